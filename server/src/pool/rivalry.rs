//! A job here whose name etcd gives to another server.
//!
//! The claim may be stale, from a backup, so that server is asked. If it does have an attempt, the
//! name stays with it and nobody may join ours. But ours runs on for as long as it is in use.

use std::time::Duration;

use hyper::Request;
use hyper::body::Bytes;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{Member, Outage, Peer};
use crate::jobs::Place;

/// With `TENANT/NAME`, it gives a server's [`Tenure`].
pub const TENURE_PATH: &str = "/v1/pool/names/";
/// The name's turn is held meanwhile.
const TENURE_TIMEOUT: Duration = Duration::from_secs(2);
/// Past it, a job that is not known to be contested may be joined.
const VERIFYING_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Tenure {
    has_job: bool,
}

impl Member {
    /// Whether the job here must not be taken for the one that its name means.
    pub fn is_contested(&self, place: &Place) -> bool {
        self.ledger.contested.lock().contains(place)
    }

    /// Finds that out now, if there is a job here whose claim has not been seen lately.
    pub async fn verify(&self, place: &Place) {
        let settle = async {
            let turn = self.turn(place).await;
            if self.is_unverified(place) {
                self.settle(&turn).await.ok();
            }
        };
        timeout(VERIFYING_TIMEOUT, settle).await.ok();
    }

    pub fn is_unverified(&self, place: &Place) -> bool {
        self.etcd().is_ok() && !self.is_contested(place) && !self.ledger.is_sure_of(place)
    }

    /// Like "absent", a no voids any claim that was read before. It does not wait for the turn,
    /// since two servers may be asking each other while each has its own.
    pub async fn tenure(&self, place: Place) -> Result<Tenure, Outage> {
        let _turn = self.try_turn(&place).ok_or_else(|| Outage("the name is busy".into()))?;
        Ok(Tenure { has_job: self.at_home(move |jobs| jobs.at(&place).is_some()).await? })
    }

    pub(super) async fn has_job(&self, rival: &Peer, place: &Place) -> Result<bool, Outage> {
        let (name, tenant) = place;
        let request = Request::get(format!("{TENURE_PATH}{tenant}/{name}")).body(Bytes::new());
        let request = request.map_err(|error| rival.failed(error.to_string()))?;
        let response = self.ask(rival, request, TENURE_TIMEOUT).await?;
        match serde_json::from_slice(response.body()) {
            Ok(Tenure { has_job }) => Ok(has_job),
            Err(_) => Err(rival.failed(format!("it answered {}", response.status()))),
        }
    }
}
