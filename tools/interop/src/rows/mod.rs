//! The rows, in one file for each subject.

mod perftest;

use crate::table::Row;

pub fn all() -> Vec<Row> {
    let subjects = [perftest::rows()];
    subjects.into_iter().flatten().collect()
}
