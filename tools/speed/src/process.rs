//! Other programs.

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// One of softroce's, which cargo puts beside this one.
pub fn program(name: &str) -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name(name))
}

pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("{:?} did not start", command.get_program()))?;
    let [out, err] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(output.status.success(), "{command:?} failed:\n{out}{err}");
    Ok(out)
}

/// It ends when this is dropped.
#[derive(Debug)]
pub struct Running(pub Child);

impl Running {
    /// Starts a server, and waits until what `list` prints shows that it listens.
    pub fn listening(server: &mut Command, list: &mut Command, port: u16) -> Result<Running> {
        let child = server.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let (running, start) = (
            Running(child.with_context(|| format!("{server:?} did not start"))?),
            Instant::now(),
        );
        while !output(list)?.contains(&format!(":{port} ")) {
            ensure!(
                start.elapsed() < Duration::from_secs(60),
                "{server:?} does not listen"
            );
        }
        Ok(running)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _it_may_have_ended = self.0.kill().and_then(|()| self.0.wait());
    }
}
