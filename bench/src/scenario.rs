//! What the ranks do.

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::script::Condition::*;
use crate::script::{Job, Pick, Script, TICK, Writer};

/// The size of an NCCL unique id, and about that of a small job's gloo address.
const ID_BYTES: usize = 128;
const ADDS_PER_RANK: u32 = 2000;
const FANOUT_BYTES: usize = 1 << 20;
/// The default of `TORCH_NCCL_RANKS_PER_ROOT`.
const RANKS_PER_ROOT: u32 = 128;
const TICKS_PER_KEEP_ALIVE: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Scenario {
    /// Ranks check in, publish an address, fetch two keys and meet at a barrier
    Boot,
    /// A boot as under `muster run`: each node first leases the job, links in TLS and claims its place
    Launch,
    /// Each rank makes 2,000 ADDs to one counter, one at a time
    Ops,
    /// Each rank publishes an address, then waits for all of them and gets them at once
    Gather,
    /// Every rank gets one 1 MiB value
    Fanout,
    /// Ranks meet at a barrier, wait for keys that never come, and are all killed
    Abort,
    /// gloo's full mesh: each rank fetches every address in turn
    Gloo,
    /// NCCL's exchange of ids, and then its poll once a second
    Nccl,
    /// torchrun's c10d rendezvous, its polls and its exit; a rank is a node
    Torchrun,
}

impl Scenario {
    pub fn usual_ranks(self) -> u32 {
        match self {
            Self::Boot | Self::Launch | Self::Abort | Self::Nccl => 16_384,
            Self::Fanout => 2048,
            Self::Gather => 1024,
            Self::Ops | Self::Gloo | Self::Torchrun => 128,
        }
    }

    pub fn leaves_ranks_waiting(self) -> bool {
        self == Self::Abort
    }

    pub fn script(self, job: Job) -> Script {
        let mut writer = Writer::new(job);
        let write = match self {
            Self::Boot | Self::Launch => boot,
            Self::Ops => ops,
            Self::Gather => gather,
            Self::Fanout => fanout,
            Self::Abort => abort,
            Self::Gloo => gloo,
            Self::Nccl => nccl,
            Self::Torchrun => torchrun,
        };
        write(&mut writer);
        writer.finish()
    }
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().expect("no value is skipped").get_name())
    }
}

fn boot(s: &mut Writer) {
    let addresses = s.family("the address of rank", "address/", s.job.ranks, ID_BYTES);
    let id = s.entry("the shared id", "id", ID_BYTES);
    s.check_in();
    // A SET has no reply to time, so its cost shows in the request that follows it.
    s.phase("get_id").set_one(&addresses, Pick::Own).only(FirstRank, |s| _ = s.set(&id)).fetch(&id);
    s.phase("get_neighbor").fetch_one(&addresses, Pick::Next);
    s.phase("barrier").barrier("arrived", "all_arrived").ready();
}

fn ops(s: &mut Writer) {
    s.phase("adds").count("counter", ADDS_PER_RANK).ready();
}

fn gather(s: &mut Writer) {
    let addresses = s.family("the address of rank", "address/", s.job.ranks, ID_BYTES);
    s.phase("wait_all").set_one(&addresses, Pick::Own).wait_for_all(&addresses);
    s.phase("get_all").get_all(&addresses).ready();
}

fn fanout(s: &mut Writer) {
    let value = s.entry("the large value", "value", FANOUT_BYTES);
    s.phase("get_value").only(FirstRank, |s| _ = s.set(&value)).fetch(&value).ready();
}

fn abort(s: &mut Writer) {
    let absent = s.family("the key of rank", "never/", s.job.ranks, 0);
    s.phase("barrier").barrier("arrived", "all_arrived").park(&absent).ready();
}

/// As recorded from PyTorch 2.16.
fn gloo(s: &mut Writer) {
    let ranks = s.job.ranks;
    let address_bytes = 154 + 8 * ranks as usize;
    let addresses = s.family("the address of rank", "default_pg/0//cpu//0/", ranks, address_bytes);
    s.check_in().phase("mesh").set_one(&addresses, Pick::Own);
    s.repeat(ranks, |s| {
        s.wait_for_one(&addresses, Pick::Round).fetch_one(&addresses, Pick::Round);
    });
    s.ready();
}

/// The classic backend, which is the one that polls.
fn nccl(s: &mut Writer) {
    s.check_in().phase("get_ids");
    let roots = s.job.ranks.div_ceil(RANKS_PER_ROOT);
    if roots == 1 {
        let id = s.entry("the shared id", "default_pg/0//cuda//0", ID_BYTES);
        s.only(FirstRank, |s| _ = s.set(&id)).only(LaterRank, |s| _ = s.fetch(&id));
    } else {
        let ids = s.family("the id of root", "default_pg/0//cuda//UniqueNCCLID:", roots, ID_BYTES);
        s.only(GroupLeader(RANKS_PER_ROOT), |s| _ = s.set_one(&ids, Pick::Group(RANKS_PER_ROOT)));
        s.wait_for_all(&ids).get_all(&ids);
    }
    s.ready().each_tick("poll", |s| _ = s.check_absent("exception_dump"));
}

/// As recorded from the agents of PyTorch 2.16.
fn torchrun(s: &mut Writer) {
    let nodes = s.job.ranks;
    let in_round = |name: &str| format!("torch.rendezvous.job.0/{name}");
    let address = s.entry("the master's address", &in_round("MASTER_ADDR"), 26);
    let port = s.entry("the master's port", &in_round("MASTER_PORT"), 5);
    let roles = s.family("the role of node", &in_round("torchelastic/role_info/"), nodes, 53);
    let assigned =
        s.family("the ranks of node", &in_round("torchelastic/assigned_ranks/"), nodes, 12);

    // A node writes to join, to keep alive and to close.
    let writes = 2 + s.job.ticks / TICKS_PER_KEEP_ALIVE;
    let state = s.phase("join").open_state("torch.rendezvous.job", writes);
    let rewrite = |s: &mut Writer| _ = s.until(WroteState, |s| _ = s.swap_state(&state));
    rewrite(s.sleep_up_to(Duration::from_millis(300)).fetch_state(&state));
    s.phase("await_round").only(StateVersionBelow(nodes), |s| {
        s.until(StateVersionReached(nodes), |s| _ = s.sleep(TICK).fetch_state(&state));
    });

    s.phase("assign_ranks").only(FirstRank, |s| _ = s.set(&address).set(&port));
    s.fetch(&address).fetch(&port).set_one(&roles, Pick::Own);
    s.only(FirstRank, |s| _ = s.wait_for_all(&roles).get_all(&roles).set_all(&assigned));
    s.fetch_one(&assigned, Pick::Own).ready();

    s.each_tick("poll", |s| {
        s.fetch_state(&state).only(EveryRounds(TICKS_PER_KEEP_ALIVE), rewrite);
    });
    let exit = |name: &str| in_round(&format!("torchelastic/agent/terminal_state/{name}"));
    s.phase("exit").barrier(&exit("num_members"), &exit("last_member")).swap_state(&state);
}
