//! The outcome of the host check, for a terminal and for the log.

use std::fmt;

/// What the host offers, next to what the settings need.
#[derive(Clone, Debug)]
pub struct Report {
    pub(super) ranks: u32,
    pub(super) findings: Vec<Finding>,
}

#[derive(Clone, Debug)]
pub(super) struct Finding {
    pub subject: &'static str,
    pub verdict: Verdict,
    pub found: String,
    pub needed: String,
    /// Shown unless the verdict is `Enough`.
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Enough,
    /// Worth knowing, but the server does its job regardless.
    Note,
    Unknown,
    Shortfall,
}

impl Report {
    /// False if anything is known to fall short. What could not be read is not held against a host.
    pub fn is_sufficient(&self) -> bool {
        self.count(Verdict::Shortfall) == 0
    }

    /// Logs a warning for each shortfall, and a plain line for each note and unknown.
    pub fn log(&self) {
        for Finding { subject, verdict, found, needed, fix } in &self.findings {
            match verdict {
                Verdict::Enough => {}
                Verdict::Shortfall => tracing::warn!(
                    target: "lifecycle",
                    subject, found, needed, fix, expect_ranks = self.ranks, "the host falls short"
                ),
                Verdict::Note | Verdict::Unknown => tracing::info!(
                    target: "lifecycle",
                    subject, found, needed, fix, "a note on the host"
                ),
            }
        }
    }

    fn count(&self, verdict: Verdict) -> usize {
        self.findings.iter().filter(|finding| finding.verdict == verdict).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self.findings.iter().map(|finding| finding.subject.len()).max().unwrap_or(0);
        for Finding { subject, verdict, found, needed, fix } in &self.findings {
            let label = match verdict {
                Verdict::Enough => "ok",
                Verdict::Note => "note",
                Verdict::Unknown => "unknown",
                Verdict::Shortfall => "SHORT",
            };
            writeln!(f, "{label:7}  {subject:width$}  found {found}; needs {needed}")?;
            if *verdict != Verdict::Enough {
                writeln!(f, "{:7}  fix: {fix}", "")?;
            }
        }
        let ranks = self.ranks;
        match (self.count(Verdict::Shortfall), self.count(Verdict::Unknown)) {
            (0, 0) => write!(f, "\nThis host is ready for {ranks} ranks."),
            (0, _) => write!(f, "\nThis host is ready for {ranks} ranks, as far as could be read."),
            (short, _) => write!(f, "\nThis host is not ready for {ranks} ranks: {short} to fix."),
        }
    }
}
