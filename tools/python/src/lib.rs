//! `softroce._native`, which the Python files beside it wrap.

#![cfg(feature = "extension")]

mod simulator;

use pyo3::PyErr;
use pyo3::exceptions::PyRuntimeError;
use softroce_proto::sync::Panicked;

/// PyO3's own `PanicException` is no `Exception`, so a test runner may not catch it.
fn internal(panicked: Panicked) -> PyErr {
    PyRuntimeError::new_err(panicked.to_string())
}

#[pyo3::pymodule]
mod _native {
    use std::borrow::Cow;
    use std::path::PathBuf;

    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;
    use softroce::offline::{Capture, Report};
    use softroce_proto::sync::catch_panic;
    use softroce_proto::wire::{Frame, Icrc, ROCE_PORT, Start};

    use crate::internal;
    #[pymodule_export]
    use crate::simulator::Simulator;

    #[derive(FromPyObject)]
    enum Source<'py> {
        Bytes(Bound<'py, pyo3::types::PyBytes>),
        File(PathBuf),
        Files(Vec<PathBuf>),
    }

    /// `options` are the values of `qp`, `mr`, `allow`, `expect`, `bus` and `clock`.
    #[pyfunction]
    fn judge(
        source: Source<'_>,
        replays: bool,
        options: [Vec<String>; 6],
        denies_warnings: bool,
    ) -> PyResult<(u8, String, String)> {
        let mut capture = match &source {
            Source::Bytes(bytes) => Capture::bytes(bytes.as_bytes()),
            Source::File(path) => Capture::file(path),
            Source::Files(paths) => Capture::files(paths),
        };
        if denies_warnings {
            capture = capture.deny_warnings();
        }
        let setters = [
            Capture::qp,
            Capture::mr,
            Capture::allow,
            Capture::expect,
            Capture::bus,
            Capture::clock,
        ];
        for (set, values) in setters.into_iter().zip(&options) {
            capture = values
                .iter()
                .fold(capture, |capture, value| set(capture, value));
        }
        let judge = if replays {
            Capture::replay
        } else {
            Capture::check
        };
        let outputs = |report: Report| (report.status(), report.to_string(), report.to_json());
        let outcome = catch_panic(|| judge(capture).map(outputs)).map_err(internal)?;
        outcome.map_err(|error| PyValueError::new_err(error.to_string()))
    }

    #[pyfunction]
    fn main(argv: Vec<std::ffi::OsString>) -> PyResult<u8> {
        catch_panic(|| softroce::cli::softroce_with(argv)).map_err(internal)
    }

    #[pyfunction]
    fn are_lanes_reversed(frame: &[u8], lanes: usize) -> PyResult<Option<bool>> {
        catch_panic(|| softroce::sim::are_lanes_reversed(frame, lanes)).map_err(internal)
    }

    #[pyfunction]
    fn icrc(frame: &[u8], starts_at_ip: bool) -> PyResult<Cow<'static, [u8]>> {
        let start = if starts_at_ip {
            Start::Ip
        } else {
            Start::Ethernet
        };
        let frame = Frame::parse(frame, start, ROCE_PORT);
        let roce = frame
            .roce()
            .ok_or_else(|| PyValueError::new_err("this is not a RoCE packet"))?;
        let correct = match roce.icrc() {
            Icrc::Bad { correct, .. } => Some(correct),
            _ => roce.icrc_on_wire(),
        };
        let cut = || {
            PyValueError::new_err(
                "the packet is shorter than its lengths say; it needs four bytes for the ICRC",
            )
        };
        Ok(Cow::Owned(correct.ok_or_else(cut)?.to_le_bytes().to_vec()))
    }
}
