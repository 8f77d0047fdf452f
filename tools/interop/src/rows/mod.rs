//! The rows, in one file for each subject.

mod doctor;
mod perftest;
mod verbs;

use crate::table::Row;

pub fn all() -> Vec<Row> {
    let subjects = [perftest::rows(), doctor::rows(), verbs::rows()];
    subjects.into_iter().flatten().collect()
}
