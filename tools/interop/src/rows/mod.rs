//! The rows, in one file for each subject.

mod cases;
mod client;
mod data;
mod doctor;
mod faults;
mod perftest;
mod probe;
mod programs;
mod server;
mod stacks;
mod tshark;
mod verbs;

use crate::table::Row;

pub fn all() -> Vec<Row> {
    let subjects = [
        perftest::rows(),
        data::rows(),
        cases::rows(),
        server::rows(),
        client::rows(),
        faults::rows(),
        probe::rows(),
        tshark::rows(),
        doctor::rows(),
        verbs::rows(),
        programs::rows(),
        stacks::rows(),
    ];
    subjects.into_iter().flatten().collect()
}
