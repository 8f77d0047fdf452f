//! The device of a program that `softroce run` has started. Its options travel in the environment.

pub mod job;
pub mod wills;

use std::env;
use std::ffi::OsString;
use std::fmt::Display;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use softroce_io::{Place, Runtime, Sharing};

use self::job::Job;
use crate::connect::spec::{BenchSpec, FaultSpec, parse_mtu};
use crate::endpoint::framer::Marking;
use crate::link::Offload;
use crate::link::Share;
use crate::report::live::Recorder;
use crate::verbs::raw::{Driver, RawDevice};
use crate::verbs::{Device, DeviceOptions};
use crate::wire::{Mac, Mtu, Psn};

const INTERFACE: &str = "SOFTROCE_IFACE";
const SIMULATOR: &str = "SOFTROCE_SIM";
const ADDRESS: &str = "SOFTROCE_IP";
const PEER_MAC: &str = "SOFTROCE_PEER_MAC";
const MTU: &str = "SOFTROCE_MTU";
const QUIET: &str = "SOFTROCE_QUIET";
const OFFLOAD: &str = "SOFTROCE_OFFLOAD";
const JSON: &str = "SOFTROCE_JSON";
const PCAP: &str = "SOFTROCE_PCAP";
const TCLASS: &str = "SOFTROCE_TCLASS";
const VLAN_PRIORITY: &str = "SOFTROCE_VLAN_PRIORITY";
const FAULTS: &str = "SOFTROCE_FAULTS";
const SEED: &str = "SOFTROCE_SEED";

/// The options of `softroce run`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    /// Without one, the device reaches only this host.
    pub interface: Option<String>,
    pub(crate) simulator: Option<PathBuf>,
    /// Of our own, in place of the kernel's.
    pub(crate) address: Option<IpAddr>,
    pub(crate) peer_mac: Option<Mac>,
    pub(crate) mtu: Option<Mtu>,
    pub quiet: bool,
    pub(crate) offload: Offload,
    pub(crate) json: Option<PathBuf>,
    pub(crate) pcap: Option<PathBuf>,
    pub(crate) marking: Marking,
    pub(crate) faults: Vec<FaultSpec>,
    pub(crate) seed: Option<u64>,
}

/// A program never drops it: a forked child has none of its threads.
#[derive(Debug)]
pub struct Launched {
    pub device: RawDevice,
    pub share: Arc<Share>,
    pub runtime: Runtime,
}

impl Launch {
    pub fn from_environment() -> Result<Launch, String> {
        Launch::read(|name| env::var_os(name))
    }

    fn read(variable: impl Fn(&str) -> Option<OsString>) -> Result<Launch, String> {
        let value = |name| variable(name).filter(|value| !value.is_empty());
        let text = |name| value(name).map(|value| value.to_string_lossy().into_owned());
        let is_on = |name| value(name).is_some_and(|value| value != "0");
        let faults = text(FAULTS).unwrap_or_default();
        let faults: Result<_, _> = faults.split_terminator(';').map(str::parse).collect();
        fn parsed<T: FromStr<Err: Display>>(
            name: &str,
            text: Option<String>,
        ) -> Result<Option<T>, String> {
            let value = text.map(|text| text.parse()).transpose();
            value.map_err(|why| format!("{name}: {why}"))
        }
        Ok(Launch {
            marking: Marking {
                traffic_class: parsed(TCLASS, text(TCLASS))?,
                vlan_priority: parsed(VLAN_PRIORITY, text(VLAN_PRIORITY))?,
            },
            interface: text(INTERFACE),
            simulator: value(SIMULATOR).map(PathBuf::from),
            address: parsed(ADDRESS, text(ADDRESS))?,
            peer_mac: parsed(PEER_MAC, text(PEER_MAC))?,
            mtu: (text(MTU).as_deref().map(parse_mtu).transpose())
                .map_err(|why| format!("{MTU}: {why}"))?,
            quiet: is_on(QUIET),
            offload: match value(OFFLOAD) {
                None => Offload::Agreed,
                Some(_) => is_on(OFFLOAD).into(),
            },
            json: value(JSON).map(PathBuf::from),
            pcap: value(PCAP).map(PathBuf::from),
            faults: faults.map_err(|why| format!("{FAULTS}: {why}"))?,
            seed: parsed(SEED, text(SEED))?,
        })
    }

    /// Those that are set.
    pub fn variables(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        let faults = String::from_iter(self.faults.iter().map(|fault| format!("{fault};")));
        let text = |byte: Option<u8>| byte.map(|byte| byte.to_string().into());
        let offload = match self.offload {
            Offload::Agreed => None,
            Offload::On => Some("1"),
            Offload::Off => Some("0"),
        };
        let all = [
            (INTERFACE, self.interface.clone().map(OsString::from)),
            (SIMULATOR, self.simulator.clone().map(OsString::from)),
            (ADDRESS, self.address.map(|it| it.to_string().into())),
            (PEER_MAC, self.peer_mac.map(|it| it.to_string().into())),
            (MTU, self.mtu.map(|it| it.to_string().into())),
            (QUIET, self.quiet.then(|| "1".into())),
            (OFFLOAD, offload.map(OsString::from)),
            (JSON, self.json.clone().map(OsString::from)),
            (PCAP, self.pcap.clone().map(OsString::from)),
            (TCLASS, text(self.marking.traffic_class)),
            (VLAN_PRIORITY, text(self.marking.vlan_priority)),
            (FAULTS, (!faults.is_empty()).then(|| faults.into())),
            (SEED, self.seed.map(|seed| seed.to_string().into())),
        ];
        all.into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
    }

    fn bench(&self) -> BenchSpec {
        BenchSpec {
            faults: self.faults.clone(),
            seed: self.seed,
            ..BenchSpec::default()
        }
    }

    /// The first PSN that a peer of the connection manager is told to send.
    pub fn pick_psn(&self) -> Psn {
        (self.bench().first_psn()).unwrap_or_else(|| Psn::new(fastrand::u32(..)))
    }

    pub fn open(&self) -> Result<Launched, String> {
        if !self.quiet {
            crate::report::log::to_stderr();
        }
        let options = (DeviceOptions::new().marking(self.marking)).offload(self.offload);
        let options = (self.address.into_iter()).fold(options, DeviceOptions::own_address);
        let options = options.peer_mac(self.peer_mac);
        let place = match (self.simulator.clone(), self.interface.clone()) {
            (Some(path), _) => Place::Simulator(path),
            (None, name) => name.map_or(Place::Local, Place::Interface),
        };
        let words = |error: crate::verbs::Error| error.to_string();
        let is_new =
            |line: &str| !self.quiet && Job::current().is_none_or(|job| job.is_first_to_say(line));
        let link = (options.open_link(place, Sharing::Slot, is_new)).map_err(words)?;
        let share = match link.share {
            Some(share) => share,
            // An address of our own is one process's, and so are its CM ports.
            None => Share::take(Some(&format!("process {}", std::process::id())))
                .map_err(|problem| problem.to_string())?,
        };
        let mut driver = (options.driver(link.attachment, &link.runtime)).map_err(words)?;
        if let Some(limit) = self.mtu {
            driver.limit_mtu(limit);
        }
        driver.inject(&self.bench());
        if !self.quiet {
            driver.drops.hold = Some(Job::hold);
        }
        let (json, pcap) = (self.json.as_deref(), self.pcap.as_deref());
        if json.or(pcap).is_some() {
            driver.recorder = Some(Recorder::claim(&mut driver.endpoint, json, pcap)?);
        }
        let device = RawDevice::new(Device::start(driver).map_err(words)?);
        Ok(Launched {
            device,
            share,
            runtime: link.runtime,
        })
    }
}

/// Whether this is a well-known program whose only job is to list devices, whatever it does to learn about them.
pub fn only_lists(program: &std::ffi::OsStr) -> bool {
    let tools = "fi_info ibstat ibstatus ibv_devices ibv_devinfo ompi_info ucx_info";
    let name = std::path::Path::new(program).file_name();
    tools.split(' ').any(|tool| name == Some(tool.as_ref()))
}

impl Launch {
    /// Jobs with the same one share a device, and so its counters.
    pub fn port_name(&self) -> String {
        let own = self.address.map(|address| address.to_string());
        own.or(self.interface.clone()).unwrap_or("lo".into())
    }

    /// Those that the device would have. It is not opened.
    pub fn addresses(&self) -> Vec<std::net::IpAddr> {
        if let Some(own) = self.address {
            return vec![own];
        }
        let Some(name) = self.interface.as_deref().filter(|name| *name != "lo") else {
            return softroce_io::local_addresses();
        };
        let interface = crate::link::Interface::find(name);
        let addresses = interface.map(|it| it.addresses()).unwrap_or_default();
        addresses.into_iter().map(|(address, _)| address).collect()
    }
}

impl Launched {
    /// Completes the reports, since the program is ending.
    pub fn finish(&self) {
        self.device.with(Driver::finish_recording);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_option_survives_the_environment() {
        let launch = Launch {
            interface: Some("eth0".into()),
            simulator: Some("/a b.sock".into()),
            address: Some([198, 18, 0, 1].into()),
            peer_mac: Some(Mac([2, 0, 0, 0, 0, 1])),
            mtu: Some(Mtu::Mtu1024),
            quiet: true,
            offload: Offload::Off,
            json: Some("a b.jsonl".into()),
            pcap: Some("c.pcapng".into()),
            faults: ["drop,nth=5", "delay,by=2ms,rate=1%"]
                .map(|text| text.parse().unwrap())
                .into(),
            seed: Some(7),
            marking: Marking {
                traffic_class: Some(106),
                vlan_priority: Some(3),
            },
        };
        for launch in [launch, Launch::default()] {
            let variable =
                |wanted: &str| Some(launch.variables().find(|(name, _)| *name == wanted)?.1);
            assert_eq!(Launch::read(variable), Ok(launch.clone()));
        }
    }
}
