//! How much work a job may do before the next job's turn.

/// Work is counted, not timed, so that it behaves the same under a fake clock. A step is about a
/// tenth of a microsecond: one key looked up, or one waiter woken.
#[derive(Debug)]
pub struct Budget {
    steps_left: isize,
}

/// Bytes copied in the time of one step.
const BYTES_PER_STEP: usize = 256;

impl Budget {
    pub fn new(steps: usize) -> Self {
        Self { steps_left: steps.try_into().unwrap_or(isize::MAX) }
    }

    /// Work that cannot be split may overdraw the budget.
    #[inline]
    pub fn spend(&mut self, steps: usize) {
        self.steps_left = self.steps_left.saturating_sub_unsigned(steps);
    }

    #[inline]
    pub fn spend_on_bytes(&mut self, bytes: usize) {
        self.spend(1 + bytes / BYTES_PER_STEP);
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.steps_left <= 0
    }

    pub fn left(&self) -> usize {
        self.steps_left.max(0) as usize
    }

    /// How much has been spent of a budget that began as `steps`.
    pub fn spent_of(&self, steps: usize) -> usize {
        steps.saturating_sub_signed(self.steps_left)
    }
}
