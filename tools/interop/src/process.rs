//! A program that a row runs, on either side, with its output in a log.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::{lab, wait};

/// Where Cargo put this program, and so the product's.
pub fn build_dir() -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    Ok(program.parent().context("no build directory")?.to_owned())
}

/// Makes sure that the table tests the product as it is now.
pub fn build_product() -> Result<()> {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(lab::repository(""));
    cargo.args([
        "build",
        "--quiet",
        "--package",
        "softroce",
        "--package",
        "softroce-verbs",
        "--lib",
        "--bins",
        "--examples",
    ]);
    cargo.args((!cfg!(debug_assertions)).then_some("--release"));
    let status = cargo.status().context("cannot run cargo")?;
    ensure!(status.success(), "softroce does not build");
    Ok(())
}

/// Dropping it ends the program.
#[derive(Debug)]
pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
    /// Ends the part that runs in the guest.
    remote_end: Option<Command>,
}

impl Process {
    pub fn start(
        name: &str,
        mut command: Command,
        log: PathBuf,
        remote_end: Option<Command>,
    ) -> Result<Process> {
        let file = File::create(&log)?;
        command.stdout(file.try_clone()?).stderr(file);
        let child = command.process_group(0).spawn();
        Ok(Process {
            name: name.to_owned(),
            child: child.with_context(|| format!("cannot start {name}"))?,
            log,
            remote_end,
        })
    }

    /// Standard output and error so far.
    pub fn output(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).into_owned())
    }

    /// Waits for a condition, and fails at once if the program ends without it.
    pub fn wait_for<T>(
        &mut self,
        what: &str,
        mut ask: impl FnMut(&Process) -> Result<Option<T>>,
    ) -> Result<T> {
        wait::until(what, || match (self.child.try_wait()?, ask(self)?) {
            (Some(status), None) => bail!("{} ended ({status}) before {what}", self.name),
            (_, answer) => Ok(answer),
        })
    }

    /// Waits for a line that begins with `start`.
    pub fn wait_for_line(&mut self, start: &str) -> Result<()> {
        self.wait_for(&format!("a line '{start}...'"), |process| {
            let is_there = process
                .output()?
                .lines()
                .any(|line| line.starts_with(start));
            Ok(is_there.then_some(()))
        })
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        let what = format!("{} to end", self.name);
        wait::until(&what, || Ok(self.child.try_wait()?))
    }

    /// Waits for exit status 0, and returns the output.
    pub fn succeed(mut self) -> Result<String> {
        let status = self.wait()?;
        ensure!(status.success(), "{} failed ({status})", self.name);
        self.output()
    }

    /// Sends Ctrl-C's signal to a program on the host.
    pub fn interrupt(&mut self) -> Result<()> {
        if self.child.try_wait()?.is_none() {
            kill_process(Pid::from_child(&self.child), Signal::INT)?;
        }
        Ok(())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if !matches!(self.child.try_wait(), Ok(None)) {
            return;
        }
        // A program that is asked first leaves its summary in the log of a failed row.
        let _ = match &mut self.remote_end {
            Some(end) => end.stdout(Stdio::null()).status().is_ok(),
            None => self.interrupt().is_ok(),
        };
        let grace = std::time::Duration::from_secs(5);
        if wait::within(grace, "the end", || Ok(self.child.try_wait()?)).is_err() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
