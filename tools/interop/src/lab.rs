//! The lab of tools/lab/rxe-lab: its life, its addresses and its switches.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// One way from the guest to the namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    pub name: &'static str,
    pub host: &'static str,
    pub guest: &'static str,
    /// An address that nobody has, for `--ip`.
    pub spare: &'static str,
    /// The address of the sender of hand-made packets.
    pub hand: &'static str,
    /// The index of `guest` among rxe's GIDs.
    pub gid_index: u8,
}

impl Network {
    pub fn is_tagged(self) -> bool {
        [VLAN_IPV4, VLAN_IPV6].contains(&self)
    }

    /// The responder's address: on a VLAN one of its own, and otherwise the host's.
    pub fn responder(self) -> &'static str {
        if self.is_tagged() {
            self.spare
        } else {
            self.host
        }
    }
}

pub const IPV4: Network = Network {
    name: "ipv4",
    host: "198.18.0.1",
    guest: "198.18.0.2",
    spare: "198.18.0.9",
    hand: "198.18.0.8",
    gid_index: 1,
};
pub const IPV6: Network = Network {
    name: "ipv6",
    host: "fd18::1",
    guest: "fd18::2",
    spare: "fd18::9",
    hand: "fd18::8",
    gid_index: 2,
};
/// Use `spare`: the host has its address only if its kernel has VLAN devices.
pub const VLAN_IPV4: Network = Network {
    name: "vlan-ipv4",
    host: "198.18.1.1",
    guest: "198.18.1.2",
    spare: "198.18.1.9",
    hand: "198.18.1.8",
    gid_index: 3,
};
pub const VLAN_IPV6: Network = Network {
    name: "vlan-ipv6",
    host: "fd18:1::1",
    guest: "fd18:1::2",
    spare: "fd18:1::9",
    hand: "fd18:1::8",
    gid_index: 4,
};
pub const VLAN_ID: u16 = 100;
/// The host's address on the control network, which carries no RoCE.
pub const HOST_CONTROL: &str = "198.19.0.1";

/// A path in the repository.
pub fn repository(path: &str) -> PathBuf {
    let tool = Path::new(env!("CARGO_MANIFEST_DIR"));
    tool.ancestors().nth(2).unwrap_or(tool).join(path)
}

#[derive(Debug)]
pub struct Lab {
    pub name: String,
    is_ours: bool,
}

impl Lab {
    /// A lab of our own, which goes down when it is dropped.
    pub fn boot() -> Result<Lab> {
        ensure!(rustix::process::geteuid().is_root(), "the lab needs root");
        let lab = Lab {
            name: format!("interop{}", std::process::id()),
            is_ours: true,
        };
        eprintln!("booting lab {}", lab.name);
        lab.control(&["up"])?;
        lab.prepared()
    }

    pub fn borrow(name: &str) -> Result<Lab> {
        let lab = Lab {
            name: name.to_owned(),
            is_ours: false,
        };
        lab.prepared()
    }

    fn prepared(self) -> Result<Lab> {
        if !self.control(&["guest", "ip", "link"])?.contains("@eth0") {
            self.control(&["vlan", &VLAN_ID.to_string()])?;
        }
        self.mend()?;
        Ok(self)
    }

    /// `rxe-lab`, for this lab.
    pub fn command(&self) -> Command {
        let mut command = Command::new(repository("tools/lab/rxe-lab"));
        command.env("RXE_LAB", &self.name).stdin(Stdio::null());
        command
    }

    /// Runs a command of `rxe-lab` and returns what it printed.
    pub fn control(&self, words: &[&str]) -> Result<String> {
        let output = self.command().args(words).output()?;
        let printed = String::from_utf8_lossy(&output.stdout);
        ensure!(
            output.status.success(),
            "'rxe-lab {}' failed: {printed}{}",
            words.join(" "),
            String::from_utf8_lossy(&output.stderr).trim_end()
        );
        Ok(printed.into_owned())
    }

    /// Undoes what a row may have done to the link.
    pub fn mend(&self) -> Result<()> {
        self.control(&["loss", "off"])?;
        self.control(&["link", "up"]).map(drop)
    }

    /// Drops this share of the RoCE frames each way, until the row ends.
    pub fn lose(&self, percent: u8) -> Result<()> {
        self.control(&["loss", &percent.to_string()]).map(drop)
    }

    /// Fails unless frames were dropped both ways since [`Self::lose`]; says how many.
    pub fn lost_both_ways(&self) -> Result<String> {
        let text = self.control(&["loss-count"])?;
        let count = |name| -> Result<u64> {
            let mut counts = text.lines().filter_map(|line| line.strip_prefix(name));
            Ok(counts.next().context("no loss count")?.trim().parse()?)
        };
        let (from, to) = (count("from-guest")?, count("to-guest")?);
        let note = format!("lost {from} from the guest and {to} to it");
        ensure!(from > 0 && to > 0, "too little loss to tell: {note}");
        Ok(note)
    }

    /// Moves this thread, and all that it starts, into the lab's namespace.
    pub fn enter(&self) -> Result<()> {
        let namespace = File::open(Path::new("/run/netns").join(&self.name))?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .context("cannot enter the lab's namespace")
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if self.is_ours
            && let Err(error) = self.control(&["down"])
        {
            eprintln!("softroce-interop: {error:#}");
        }
    }
}
