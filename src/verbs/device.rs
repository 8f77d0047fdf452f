//! The device and its protection domains.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use softroce_io::Runtime;

use super::driver::Driver;
use super::error::Result;
use super::runner::Runner;
use super::{DeviceOptions, Error, Event, Mtu};
use crate::transport::DomainId;

/// A RoCEv2 endpoint. A clone is another handle to the same one.
///
/// It runs until it and everything made from it have been dropped. The last drop waits, for a
/// second at most, until the final acknowledgements and disconnect requests have left.
#[derive(Clone, Debug)]
pub struct Device(pub(super) Arc<Runner>);

impl Device {
    /// On an Ethernet interface, with the addresses that the kernel has there. It needs `CAP_NET_RAW`.
    pub fn open(interface: &str) -> Result<Device> {
        DeviceOptions::new().open(interface)
    }

    /// On UDP sockets at these addresses of the host, which needs no privileges. Over IPv4, only
    /// 16 bits of an arriving packet's ICRC can be checked.
    pub fn open_udp(addresses: &[IpAddr]) -> Result<Device> {
        DeviceOptions::new().open_udp(addresses)
    }

    /// Two devices joined in memory, for tests. The first is 198.18.0.1 and fd18::1, and the second
    /// 198.18.0.2 and fd18::2.
    pub fn pair() -> Result<(Device, Device)> {
        DeviceOptions::new().pair()
    }

    pub(crate) fn start(driver: Driver) -> Result<Device> {
        Ok(Device(Arc::new(Runner::start(driver)?)))
    }

    /// Its clock, and the way to wait on it.
    pub(crate) fn runtime(&self) -> Runtime {
        self.0.lock(|driver| driver.port.runtime.clone())
    }

    /// Why its link cannot be read, such as the end of a simulation.
    pub(crate) fn link_failure(&self) -> Option<String> {
        (self.0).lock(|driver| Some(driver.port.read_error.as_ref()?.to_string()))
    }

    /// Its GID table.
    pub fn addresses(&self) -> Vec<IpAddr> {
        self.0.with(|driver| driver.current_addresses().to_vec())
    }

    /// The largest path MTU that its link carries, which is also the longest datagram.
    pub fn mtu(&self) -> Mtu {
        self.0.with(|driver| driver.mtu())
    }

    /// Makes a protection domain.
    pub fn create_domain(&self) -> Domain {
        Domain {
            device: self.clone(),
            id: DomainId(self.0.with(Driver::next_id) as u32),
        }
    }

    /// Takes the oldest asynchronous event, waiting up to `timeout` for one. The newest 4,096 are kept.
    pub fn next_event(&self, timeout: Duration) -> Option<Event> {
        self.0.wait_for(timeout, |driver| driver.events.pop_front())
    }

    /// For each rule by which packets were dropped or refused: the latest case, and how many in all.
    pub fn drops(&self) -> Vec<(Error, u64)> {
        self.0.with(|driver| driver.drops.by_rule())
    }

    /// Its counters by name. They are those of mlx5 in sysfs, and `rx_packets`, `tx_packets`,
    /// `rx_lost` (we had no room), `tx_discarded` (the link refused) and `events_lost`.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        self.0.with(|driver| driver.counters())
    }

    /// Waits up to `timeout` until all that can be sent has left and the recording is written.
    /// Unlike a drop, it reports a recording that failed.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        self.0.flush(timeout)
    }

    pub(crate) fn source_for(&self, peer: IpAddr, wanted: Option<IpAddr>) -> Result<IpAddr> {
        self.0.with(|driver| driver.source_for(peer, wanted))
    }

    pub(super) fn check_owns(&self, other: &Device, what: &str) -> Result<()> {
        if Arc::ptr_eq(&self.0, &other.0) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the {what} belongs to another device"
        )))
    }
}

/// A protection domain: its queue pairs reach only its regions and windows. A clone is another
/// handle to the same one.
#[derive(Clone, Debug)]
pub struct Domain {
    pub(super) device: Device,
    pub(super) id: DomainId,
}
