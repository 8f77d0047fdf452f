//! A responder, a requester or a cable.

use std::borrow::Cow;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use softroce::sim::{AnyEnd, Cable, Request, parse_start};
use softroce::verbs::Remote;
use softroce_proto::sync::{Mutex, PanicGuard, catch_panic};

use crate::internal;

type Bytes = Cow<'static, [u8]>;
/// The fields of `softroce.Completion`.
type Completion = (u64, u32, Option<String>, Bytes, usize, Option<u32>);

#[pyclass(frozen)]
#[derive(Debug)]
pub struct Simulator(Mutex<PanicGuard<AnyEnd>>);

impl Simulator {
    fn open<E: Into<AnyEnd>>(open: impl FnOnce() -> Result<E, String>) -> PyResult<Simulator> {
        let end = catch_panic(open).map_err(internal)?;
        let end = end.map_err(PyValueError::new_err)?.into();
        Ok(Simulator(Mutex::new(PanicGuard::new(end))))
    }

    fn with<T>(&self, call: impl FnOnce(&mut AnyEnd) -> T) -> PyResult<T> {
        self.0.lock().call(call).map_err(internal)
    }

    fn try_with<T>(&self, call: impl FnOnce(&mut AnyEnd) -> Result<T, String>) -> PyResult<T> {
        self.with(call)?.map_err(PyValueError::new_err)
    }

    fn post(&self, request: Request) -> PyResult<u64> {
        self.try_with(|end| end.requester()?.post(request))
    }
}

#[pymethods]
impl Simulator {
    #[staticmethod]
    fn responder(options: Vec<String>, starts_at: &str) -> PyResult<Simulator> {
        Simulator::open(|| softroce::cli::simulator_with_frames(&options, starts_at))
    }

    #[staticmethod]
    fn requester(options: Vec<String>, starts_at: &str) -> PyResult<Simulator> {
        Simulator::open(|| softroce::cli::requester(&options, starts_at))
    }

    #[staticmethod]
    fn cable(path: PathBuf, starts_at: &str) -> PyResult<Simulator> {
        Simulator::open(|| Cable::listen(&path, parse_start(starts_at)?))
    }

    fn receive(&self, ns: u64, frame: &[u8]) -> PyResult<()> {
        self.with(|end| end.receive(Duration::from_nanos(ns), frame))
    }

    fn transmit(&self, ns: u64) -> PyResult<Option<Bytes>> {
        self.with(|end| end.transmit(Duration::from_nanos(ns)).map(Cow::Owned))
    }

    fn next_wake(&self) -> PyResult<Option<u128>> {
        self.with(|end| end.next_wake().map(|time| time.as_nanos()))
    }

    fn take_log(&self) -> PyResult<String> {
        self.with(|end| end.take_log())
    }

    fn read(&self, rkey: u32, va: u64, len: u32) -> PyResult<Bytes> {
        let mut bytes = vec![0; len as usize];
        self.try_with(|end| end.read_memory(rkey, va, &mut bytes))?;
        Ok(Cow::Owned(bytes))
    }

    fn write(&self, rkey: u32, va: u64, data: &[u8]) -> PyResult<()> {
        self.try_with(|end| end.write_memory(rkey, va, data))
    }

    fn finish(&self, ns: u64) -> PyResult<Vec<String>> {
        self.with(|end| end.finish(Duration::from_nanos(ns)))?
            .map_err(PyRuntimeError::new_err)
    }

    fn take_frames(&self) -> PyResult<Bytes> {
        self.try_with(|end| end.responder()?.take_frames().map(Cow::Owned))
    }

    fn is_suite_finished(&self) -> PyResult<bool> {
        self.try_with(|end| Ok(end.responder()?.is_suite_finished()))
    }

    /// In short waits, so that Ctrl-C works and other threads run.
    fn wait_for_command(&self, python: Python<'_>, seconds: f64) -> PyResult<bool> {
        let start = Instant::now();
        loop {
            let left = seconds - start.elapsed().as_secs_f64();
            let timeout = Duration::try_from_secs_f64(left.clamp(0.0, 0.05)).unwrap_or_default();
            let is_attached = self.try_with(|end| Ok(end.cable()?.wait_for_command(timeout)))?;
            if is_attached || timeout.is_zero() {
                return Ok(is_attached);
            }
            python.detach(std::thread::yield_now);
            python.check_signals()?;
        }
    }

    fn commands(&self) -> PyResult<(usize, u64)> {
        self.try_with(|end| {
            end.cable()
                .map(|cable| (cable.attached(), cable.detached()))
        })
    }

    fn close_cable(&self) -> PyResult<()> {
        self.try_with(|end| end.cable().map(Cable::close))
    }

    fn post_write(&self, rkey: u32, va: u64, data: &[u8], immediate: Option<u32>) -> PyResult<u64> {
        self.post(Request::Write(
            Remote::new(va, rkey),
            data.into(),
            immediate,
        ))
    }

    fn post_send(&self, data: &[u8], immediate: Option<u32>) -> PyResult<u64> {
        self.post(Request::Send(data.into(), immediate))
    }

    fn post_read(&self, rkey: u32, va: u64, len: usize) -> PyResult<u64> {
        self.post(Request::Read(Remote::new(va, rkey), len))
    }

    /// Adds `value`, or with `expected`, swaps it in.
    fn post_atomic(&self, rkey: u32, va: u64, value: u64, expected: Option<u64>) -> PyResult<u64> {
        let at = Remote::new(va, rkey);
        self.post(match expected {
            Some(expected) => Request::CompareSwap(at, expected, value),
            None => Request::FetchAdd(at, value),
        })
    }

    fn poll(&self) -> PyResult<Option<Completion>> {
        let done = self.try_with(|end| Ok(end.requester()?.poll()))?;
        Ok(done.map(|it| {
            (
                it.id,
                it.status as u32,
                it.error,
                it.data.into(),
                it.len,
                it.immediate,
            )
        }))
    }

    fn outstanding(&self) -> PyResult<usize> {
        self.try_with(|end| Ok(end.requester()?.outstanding()))
    }

    /// For the tests.
    #[cfg(debug_assertions)]
    fn panic(&self) -> PyResult<()> {
        self.with(|_| panic!("on purpose"))
    }
}
