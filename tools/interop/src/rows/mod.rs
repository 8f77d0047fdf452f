//! The rows, in one file for each subject.

mod doctor;
mod perftest;

use crate::table::Row;

pub fn all() -> Vec<Row> {
    let subjects = [perftest::rows(), doctor::rows()];
    subjects.into_iter().flatten().collect()
}
