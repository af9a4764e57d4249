//! A job's options, written so that a server can go back to a release that has fewer.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

use crate::settings::JobOptions;

/// Those that every reader of the format knows. This list never grows.
const ORIGINAL: [&str; 9] = [
    "ranks",
    "spread",
    "networks",
    "tls",
    "relay_only",
    "protocol",
    "paddle_quick_ack",
    "xgboost_sort_by",
    "xgboost_stop_on_error",
];

/// Leaves out any later option that has its default.
pub fn write<T: Serialize + Default, S: Serializer>(options: &T, to: S) -> Result<S::Ok, S::Error> {
    let (options, defaults) = (json!(options), json!(T::default()));
    let fields = options.as_object().into_iter().flatten();
    let fields = fields.filter(|&(name, it)| ORIGINAL.contains(&&**name) || *it != defaults[name]);
    to.collect_map(Vec::from_iter(fields))
}

/// Passes over what this release does not know. That is only for a job that has ended, whose
/// options no longer guard anything.
pub fn read_known<'de, D: Deserializer<'de>>(from: D) -> Result<JobOptions, D::Error> {
    let mut fields = Map::<String, Value>::deserialize(from)?;
    fields.retain(|name, value| JobOptions::deserialize(json!({ name: value })).is_ok());
    JobOptions::deserialize(Value::from(fields)).map_err(serde::de::Error::custom)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default, Serialize)]
    struct NextRelease {
        #[serde(flatten)]
        today: JobOptions,
        is_new: bool,
    }

    #[test]
    fn a_later_option_is_in_the_way_of_going_back_only_while_a_running_job_uses_it() {
        let today = JobOptions { ranks: Some(8), ..JobOptions::default() };
        let [unused, used] = [false, true].map(|is_new| {
            write(&NextRelease { today: today.clone(), is_new }, serde_json::value::Serializer)
        });
        let (unused, used) = (unused.unwrap(), used.unwrap());
        assert_eq!(JobOptions::deserialize(&unused).unwrap(), today);
        assert!(JobOptions::deserialize(&used).unwrap_err().to_string().contains("is_new"));
        assert_eq!(read_known(&used).unwrap(), today);
    }
}
