//! The ways to open a device.

use std::net::IpAddr;
use std::path::PathBuf;

use softroce_io::{Attachment, LinkOptions, Opened, Place, Runtime, Sharing};

use super::driver::Driver;
use super::error::{Explain, Result};
use super::{Device, Error};
use crate::endpoint::Medium;
use crate::endpoint::framer::Marking;
use crate::link::{MemoryLink, Offload, UdpLink};
use crate::report::live::Recorder;
use crate::wire::{Mac, Mtu, ROCE_PORT, Vlan, Vlans};

/// How a [`Device`] is opened, for when the defaults will not do.
#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    own_addresses: Vec<IpAddr>,
    vlan: Option<u16>,
    peer_mac: Option<Mac>,
    udp_port: Option<u16>,
    traffic_class: Option<u8>,
    vlan_priority: Option<u8>,
    record: Option<PathBuf>,
    offload: Offload,
}

impl DeviceOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// For [`Self::open`]: use this address, which the kernel must not have, and not the
    /// interface's. The device answers ARP, neighbour discovery and ping itself. Up to three.
    #[must_use]
    pub fn own_address(mut self, address: IpAddr) -> Self {
        self.own_addresses.push(address.to_canonical());
        self
    }

    setters! {
        /// With [`Self::own_address`]: look for peers, and send to groups, on this VLAN. Answers
        /// always go back with the tags that came.
        vlan: u16;
        /// The UDP destination port, in both directions. RoCE's is 4791.
        udp_port: u16;
        /// The traffic class (DSCP times 4) of every packet but a CNP, whatever a queue pair or an
        /// address has. Without it, a queue pair that has none follows its peer's requests.
        traffic_class: u8;
        /// The VLAN priority, 0 to 7, of every packet but a CNP. Untagged frames get a tag of VLAN 0.
        /// Without it, a queue pair follows its peer's requests. Not for [`Self::open_udp`].
        vlan_priority: u8;
    }

    /// For [`Self::open`]: hand runs of like packets to the kernel as one, which is several times
    /// as fast. They then carry a UDP checksum, which rxe accepts and a ConnectX may not. Without
    /// this call, that is done only to a peer that is softroce too, on a virtual interface.
    #[must_use]
    pub fn segmentation_offload(self, is_on: bool) -> Self {
        self.offload(is_on.into())
    }

    pub(crate) fn offload(self, offload: Offload) -> Self {
        DeviceOptions { offload, ..self }
    }

    /// Write every frame, in and out, to this pcapng file. Of a pair, the first device is recorded.
    /// A frame is in the file before its completion can be polled, so a crash loses none.
    #[must_use]
    pub fn record(mut self, path: impl Into<PathBuf>) -> Self {
        self.record = Some(path.into());
        self
    }

    /// See [`Device::open`].
    pub fn open(&self, interface: &str) -> Result<Device> {
        self.open_at(Place::Interface(interface.to_owned()), Sharing::None)
    }

    /// See [`Device::open_udp`].
    pub fn open_udp(&self, addresses: &[IpAddr]) -> Result<Device> {
        self.refuse_own_address("the UDP link uses the host's addresses")?;
        self.open_at(Place::Udp(addresses.to_vec()), Sharing::None)
    }

    /// See [`Device::pair`].
    pub fn pair(&self) -> Result<(Device, Device)> {
        const FRAMES: usize = 4096;
        self.refuse_own_address("a pair has fixed addresses")?;
        let macs = [1, 2].map(|end| Mac([2, 0, 0, 0, 0, end]));
        let mtu = Mtu::Mtu4096.link_mtu_needed() as usize;
        let (near, far) =
            MemoryLink::pair(macs, mtu, FRAMES).map_err(Error::system("make a pair"))?;
        let addresses = |end: usize| -> Vec<IpAddr> {
            let v6 = [0xfd18, 0, 0, 0, 0, 0, 0, end as u16 + 1];
            vec![[198, 18, 0, end as u8 + 1].into(), v6.into()]
        };
        let attach = |link: MemoryLink, end: usize| {
            let link = Box::new(link.with_packets(addresses(1 - end)));
            let peer = Some(macs[1 - end]);
            Attachment::new(link, Medium::PointToPoint { peer }, addresses(end))
        };
        let plain = DeviceOptions::new().udp_port(self.port()?);
        let runtime = Runtime::realtime();
        let first = self.start(attach(near, 0), &runtime)?;
        Ok((first, plain.start(attach(far, 1), &runtime)?))
    }

    pub(crate) fn open_at(&self, place: Place, sharing: Sharing) -> Result<Device> {
        let link = self.open_link(place, sharing, |_| true)?;
        self.start(link.attachment, &link.runtime)
    }

    /// Logs what may keep packets from the device, if `is_new` says so of the line.
    pub(crate) fn open_link(
        &self,
        place: Place,
        sharing: Sharing,
        is_new: impl Fn(&str) -> bool,
    ) -> Result<Opened> {
        let options = LinkOptions {
            own_addresses: self.own_addresses.clone(),
            vlans: self.vlans()?,
            peer_mac: self.peer_mac,
            udp_port: self.port()?,
            offload: self.offload,
            ..LinkOptions::new(place, sharing)
        };
        let link = options.open(fastrand::u64(..)).map_err(Explain::explain)?;
        for problem in link.problems.iter().filter(|it| is_new(&it.to_string())) {
            tracing::warn!(fix = problem.fix(), "{problem}");
        }
        if let (Place::Interface(name), true) = (&options.place, link.lacks_rights) {
            let caveat = UdpLink::CAVEAT;
            let line =
                format!("no raw-socket rights, so {name} is used through UDP sockets; {caveat}");
            if is_new(&line) {
                tracing::warn!("{line}");
            }
        } else if let Some(caveat) = link.caveat() {
            tracing::info!("{caveat}");
        }
        Ok(link)
    }

    /// The next hop to every peer, for hardware that answers no ARP.
    pub(crate) fn peer_mac(self, peer_mac: Option<Mac>) -> Self {
        DeviceOptions { peer_mac, ..self }
    }

    pub(crate) fn marking(self, marking: Marking) -> Self {
        DeviceOptions {
            traffic_class: marking.traffic_class,
            vlan_priority: marking.vlan_priority,
            ..self
        }
    }

    pub(crate) fn start(&self, link: Attachment, runtime: &Runtime) -> Result<Device> {
        Device::start(self.driver(link, runtime)?)
    }

    pub(crate) fn driver(&self, link: Attachment, runtime: &Runtime) -> Result<Driver> {
        let marking = Marking {
            traffic_class: self.traffic_class,
            vlan_priority: self.vlan_priority,
        };
        // A link that is too small must not cost an earlier recording.
        let mut driver = Driver::new(link, runtime, (self.port()?, marking))?;
        if let Some(path) = &self.record {
            let failed = format!("record to {}", path.display());
            let recorder = Recorder::create(&mut driver.endpoint, path);
            driver.recorder = Some(recorder.map_err(Error::system(&failed))?);
        }
        Ok(driver)
    }

    fn port(&self) -> Result<u16> {
        match self.udp_port.unwrap_or(ROCE_PORT) {
            0 => Err(Error::invalid(
                "the UDP port cannot be 0: the peer must know it",
            )),
            port => Ok(port),
        }
    }

    fn vlans(&self) -> Result<Vlans> {
        match self.vlan {
            None => Ok(Vlans::NONE),
            Some(_) if self.own_addresses.is_empty() => Err(Error::invalid(
                "a VLAN needs an address of our own; with the kernel's, open the VLAN's interface",
            )),
            Some(id @ 0..=4094) => Ok(Vlan::new(id).into()),
            Some(id) => Err(Error::invalid(format!(
                "the VLAN is {id}, and can be at most 4094"
            ))),
        }
    }

    fn refuse_own_address(&self, why: &str) -> Result<()> {
        match self.own_addresses.first() {
            Some(address) => Err(Error::invalid(format!(
                "cannot take {address} as our own: {why}"
            ))),
            None => self.vlans().map(drop),
        }
    }
}
