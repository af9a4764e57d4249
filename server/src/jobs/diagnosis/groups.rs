//! Reading PyTorch's keys as process groups and their members.
//!
//! Gloo's members meet at `default_pg/GROUP//DEVICE//CONTEXT/MEMBER`. Old releases have no device,
//! and new ones put a subgroup's name after the default group's.

use super::family::show_key;

const GROUPS: &str = "default_pg/";
/// The name that PyTorch gives to the group of all ranks.
const DEFAULT_GROUP: &str = "0";
const DEVICES: [&str; 3] = ["cpu", "cuda", "xpu"];
/// NCCL's ids are numbered by communicator, the shim's keys by attempt and torchrun's by node.
const NOT_BY_RANK: [&str; 3] = ["//cuda//", "/muster/", "/torchelastic/"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Group {
    /// Its members' numbers are their ranks.
    Default,
    /// With its name. Its members count from 0, whatever their ranks.
    Sub(String),
}

impl Group {
    /// The group whose members meet by this key. The member's number may be left off.
    pub fn of(key: &[u8]) -> Option<Self> {
        let (_, rest) = str::from_utf8(key).ok()?.split_once(GROUPS)?;
        let (path, last) = rest.rsplit_once("//")?;
        let (context, member) = last.split_once('/')?;
        let is_digits = |text: &str| text.bytes().all(|it| it.is_ascii_digit());
        if !is_digits(context) || !is_digits(member.trim_start_matches("rank_")) {
            return None;
        }
        let with_device = path.rsplit_once("//").filter(|(_, device)| DEVICES.contains(device));
        Some(match with_device.map_or(path, |(names, _)| names) {
            DEFAULT_GROUP => Self::Default,
            names => Self::Sub(show_key(names.rsplit("//").next()?.as_bytes())),
        })
    }
}

/// False if the key's numbers are known to be something else than ranks or members.
pub fn may_name_a_member(key: &[u8]) -> bool {
    let text = String::from_utf8_lossy(key);
    Group::of(key).is_some() || !NOT_BY_RANK.iter().any(|part| text.contains(part))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_releases_keys_give_their_group() {
        let sub = Some(Group::Sub("1".into()));
        for (key, group) in [
            ("/default_pg/0//cpu//0/2", Some(Group::Default)),
            ("/init-4-2/default_pg/0//cpu//0/2", Some(Group::Default)),
            ("/default_pg/0//0/rank_2", Some(Group::Default)),
            ("/default_pg/0//1//cpu//0/1", sub.clone()),
            ("/default_pg/1//cpu//0/1", sub.clone()),
            ("/default_pg/1//0/1", sub),
            ("/default_pg/0//cuda//0", None),
            ("/default_pg/0//shard/1", None),
        ] {
            assert_eq!(Group::of(key.as_bytes()), group, "{key}");
        }
    }
}
