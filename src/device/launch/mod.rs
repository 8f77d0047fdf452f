//! The device of a program that `softroce run` has started, as the environment describes it.

use std::env;
use std::net::Ipv4Addr;

use super::verbs::{Device, DeviceOptions, Error};

/// The interface to open. Without it, the device is the local one.
pub const INTERFACE_VARIABLE: &str = "SOFTROCE_IFACE";
/// If it is set to anything but nothing or 0, failures are not explained.
pub const QUIET_VARIABLE: &str = "SOFTROCE_QUIET";

/// Opens a new device. A forked child calls it again, and must forget, not drop, its parent's.
pub fn open_device() -> Result<Device, Error> {
    match interface() {
        Some(name) => Device::open(&name),
        None => (DeviceOptions::new().udp_port(fastrand::u16(20_000..32_000)))
            .open_udp(&[Ipv4Addr::LOCALHOST.into()]),
    }
}

/// The interface that [`open_device`] opens; `None` for the local device.
pub fn interface() -> Option<String> {
    env::var(INTERFACE_VARIABLE)
        .ok()
        .filter(|name| !name.is_empty())
}

/// Whether failures are explained on standard error.
pub fn explains() -> bool {
    env::var_os(QUIET_VARIABLE).is_none_or(|value| value.is_empty() || value == "0")
}
