//! How other threads hand a reactor work.

use std::sync::PoisonError;

use crate::sync::Mutex;

/// Messages for one reactor. Whoever finds it empty rings the reactor's doorbell after posting, and
/// the reactor silences the doorbell before it collects, so no message is left unannounced.
#[derive(Debug)]
pub struct Mailbox<Message> {
    messages: Mutex<Vec<Message>>,
}

impl<Message> Default for Mailbox<Message> {
    fn default() -> Self {
        Self { messages: Mutex::new(Vec::new()) }
    }
}

impl<Message> Mailbox<Message> {
    /// Posts a batch in one step, and calls `ring` if nobody else has since the last collection.
    pub fn post(&self, batch: impl IntoIterator<Item = Message>, ring: impl FnOnce()) {
        let mut messages = self.messages.lock().unwrap_or_else(PoisonError::into_inner);
        let was_empty = messages.is_empty();
        messages.extend(batch);
        drop(messages);
        if was_empty {
            ring();
        }
    }

    /// Calls `silence`, then swaps everything posted into `empty`, whose memory is used next.
    pub fn collect(&self, empty: &mut Vec<Message>, silence: impl FnOnce()) {
        debug_assert!(empty.is_empty());
        silence();
        std::mem::swap(&mut *self.messages.lock().unwrap_or_else(PoisonError::into_inner), empty);
    }
}
