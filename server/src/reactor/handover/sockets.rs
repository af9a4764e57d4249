//! One job's listener, connections and dials, gathered from every reactor or given back to them.

use std::sync::Arc;

use super::{PausedReactor, PausedReactors};
use crate::dialect::Dial;
use crate::jobs::Job;
use crate::reactor::dials::{Dials, Queued};
use crate::reactor::listener::Listener;
use crate::reactor::platform::Platform;
use crate::reactor::scheduler::LocalJob;
use crate::snapshot::{self as saved, Bytes, Descriptor, Unfit};
use crate::store::{Loader, Saver};

impl<P: Platform> PausedReactors<P> {
    /// `enclose` is given each of the job's sockets, and says how the snapshot is to refer to it.
    pub fn save<'a>(
        &'a self,
        job: &Job,
        saver: &mut Saver,
        mut enclose: impl FnMut(&'a P::Socket) -> Descriptor,
    ) -> Result<saved::Sockets, Unfit> {
        let (mut port, mut connections, mut dials) = (None, Vec::new(), Vec::new());
        for PausedReactor { reactor, arrival_tags, .. } in &self.reactors {
            let Some(job_index) = reactor.jobs.find(job.spec.id) else { continue };
            let LocalJob {
                job: _,
                listener,
                members,
                ready,
                streak: _,
                dials: its_dials,
                ending: _,
                intake: _,
                accepted: _,
                woken: _,
                must_flush: _,
                late_wakes: _,
                in_rotation: _,
            } = &reactor.jobs[job_index];
            if let Some(listener) = listener {
                port = Some(enclose(&listener.socket));
            }
            let idle = members.iter().filter(|&&index| !reactor.connections[index].queued);
            for &index in ready.iter().chain(idle) {
                let connection = &reactor.connections[index];
                let saved = connection.save(enclose(&connection.socket), reactor.index, saver)?;
                let arrival_tag = arrival_tags.get(&index).copied();
                connections.push(saved::Connection { arrival_tag, ..saved });
            }
            let Dials { queue, under_way: _, is_backing_off: _ } = its_dials;
            for Queued { dial: Dial { to, message }, since, _bytes } in queue {
                let (message, since) = (Bytes::copy_from_slice(message), saver.clock.save(*since));
                dials.push(saved::Dial { to: *to, message, since });
            }
        }
        let listener = port.ok_or(Unfit("a job has no listener"))?;
        Ok(saved::Sockets { listener, connections, dials })
    }

    /// Makes no call on any socket. Connections that shared a reactor still do.
    pub fn restore(
        &mut self,
        job: &Arc<Job>,
        from: saved::Sockets,
        loader: &mut Loader,
        mut claim: impl FnMut(Descriptor) -> Result<P::Socket, Unfit>,
    ) -> Result<(), Unfit> {
        let saved::Sockets { listener, connections, dials } = from;
        let count = self.reactors.len();
        for connection in connections {
            let socket = claim(connection.socket)?;
            let (tag, paused) =
                (connection.arrival_tag, &mut self.reactors[connection.reactor % count]);
            let index = paused.reactor.restore(job, connection, socket, loader)?;
            paused.arrival_tags.extend(tag.map(|tag| (index, tag)));
        }

        let home = &mut self.reactors[job.spec.home].reactor;
        let job_index = home.jobs.open(job.clone());
        home.jobs[job_index].listener = Some(Listener::new(claim(listener)?, home.index));
        home.shared.own_ports.insert(job.spec.address);
        for saved::Dial { to, message, since } in dials {
            home.queue_dial(job_index, Dial { to, message: message.to_vec() });
            if let Some(queued) = home.jobs[job_index].dials.queue.back_mut() {
                queued.since = loader.clock.load(since);
            }
        }
        Ok(())
    }
}
