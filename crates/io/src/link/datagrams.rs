//! The kernel's UDP, for the handshakes of FPGA cores.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};

use rustix::net::{self, SocketType, sockopt};

use super::{Problem, inet_socket, sys};

/// A socket that does not block, and takes IPv4 datagrams and broadcasts from this interface only.
/// With port 0, the kernel picks one.
pub fn udp_socket_on(interface: &str, port: u16) -> Result<UdpSocket, Problem> {
    let open = || -> io::Result<UdpSocket> {
        let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, port));
        let socket = inet_socket(address.ip(), SocketType::DGRAM)?;
        // A core's own tools may listen for its broadcasts too.
        sockopt::set_socket_reuseaddr(&socket, port != 0)?;
        sys::bind_to_device(&socket, interface)?;
        net::bind(&socket, &address)?;
        Ok(socket.into())
    };
    open().map_err(|cause| Problem::CannotListen {
        place: format!("UDP port {port} of {interface}"),
        cause,
    })
}
