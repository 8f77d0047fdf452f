//! What `ethtool -k` and `ethtool -l` show.

use std::io;
use std::os::fd::AsRawFd;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::{checked, interface_request};

const GET_FLAGS: u32 = 0x25;
const GET_CHANNELS: u32 = 0x3c;
const RX_VLAN: u32 = 1 << 8;

/// The answer to one of the commands above: `ethtool_value` or the longer `ethtool_channels`.
fn ask(interface: &str, command: u32) -> io::Result<[u32; 9]> {
    let socket = net::socket_with(
        AddressFamily::INET,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let (mut words, mut request) = (
        [command, 0, 0, 0, 0, 0, 0, 0, 0],
        interface_request(interface)?,
    );
    request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
    // SAFETY: for either command, the kernel writes no more than `words` holds.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) })?;
    Ok(words)
}

/// Whether the NIC takes the VLAN tag out of a frame that it receives.
pub fn strips_vlan_tags(interface: &str) -> io::Result<bool> {
    Ok(ask(interface, GET_FLAGS)?[1] & RX_VLAN != 0)
}

/// A driver that does not say has one.
pub fn receive_queues(interface: &str) -> u32 {
    ask(interface, GET_CHANNELS).map_or(1, |[.., rx, _, _, combined]| (rx + combined).max(1))
}
