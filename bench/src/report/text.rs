//! The report for a terminal.

use std::fmt;

use super::Report;
use super::sections::{Table, percentiles};

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.setup.lines().iter().try_for_each(|line| writeln!(f, "{line}"))?;
        // A sweep has too many sizes for the phases of each.
        for outcomes in self.comparisons().filter(|_| self.sweeps.is_empty()) {
            write!(f, "\n{}\n{}", outcomes[0].case, percentiles(outcomes))?;
        }
        for table in [self.health(), self.overview()].into_iter().chain(self.further_tables()) {
            write!(f, "\n{table}")?;
        }
        self.notes().iter().try_for_each(|note| write!(f, "\n{note}\n"))?;
        for (question, answers) in self.questions() {
            writeln!(f, "\n{question}")?;
            for (label, answer) in answers {
                writeln!(f, "  {label:<10} {answer}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max();
        let widths = Vec::from_iter((0..self.rows[0].len()).filter_map(width));
        for row in &self.rows {
            for (column, (cell, &width)) in row.iter().zip(&widths).enumerate() {
                match column {
                    0 => write!(f, "{cell:<width$}")?,
                    _ if column < self.label_columns => write!(f, "  {cell:<width$}")?,
                    _ => write!(f, "  {cell:>width$}")?,
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}
