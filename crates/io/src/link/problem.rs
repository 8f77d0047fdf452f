//! What can be wrong with the host's set-up, each with its remedy.

use crate::endpoint::stack::BadAddress;
use std::io;
use std::net::IpAddr;
use std::path::PathBuf;

/// `Display` is the message; [`Problem::fix`] is what to do about it. No command in a fix is ever run.
#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("there is no interface named {name}")]
    NoSuchInterface { name: String, existing: Vec<String> },
    #[error("{interface} is not an Ethernet interface")]
    NotEthernet { interface: String },
    #[error("a packet socket needs the CAP_NET_RAW capability")]
    NoRawPermission { program: PathBuf },
    #[error("no permission to create or use TAP {interface}")]
    NoTapPermission { interface: String },
    #[error("{interface} is not a TAP, or another program is attached to it")]
    NotAFreeTap { interface: String },
    #[error("{interface} is switched off")]
    SwitchedOff { interface: String },
    #[error("{interface} has no carrier")]
    NoCarrier { interface: String },
    #[error("{interface} has MTU {link_mtu}, and path MTU {path_mtu} needs {needed}")]
    MtuTooSmall {
        interface: String,
        link_mtu: usize,
        path_mtu: usize,
        needed: usize,
    },
    #[error("{interface} has no IP address, or only a link-local IPv6 one")]
    NoAddress { interface: String },
    #[error(
        "the NIC behind {interface} has RoCE of its own ({device}), and keeps UDP 4791 from us"
    )]
    NicConsumesRoce {
        interface: String,
        device: String,
        switch: RoceSwitch,
    },
    #[error("rxe device {device} is on {interface}, and answers RoCE packets too")]
    RxeOnInterface { interface: String, device: String },
    #[error("something else holds UDP port {port} on {interface}, and may answer RoCE packets too")]
    PortTaken { interface: String, port: u16 },
    #[error("{interface} discarded {count} frames before we could see them ({counter})")]
    NicDiscards {
        interface: String,
        counter: &'static str,
        count: u64,
        advice: &'static str,
    },
    #[error("{address} cannot be the endpoint's own address: {reason}")]
    BadOwnAddress {
        address: String,
        reason: &'static str,
    },
    #[error("no interface has the address {address}")]
    NotLocal { address: IpAddr },
    #[error("something else holds UDP port {port} of {address}")]
    UdpPortTaken { address: IpAddr, port: u16 },
    #[error("cannot listen for TCP on {place}: {cause}")]
    CannotListen { place: String, cause: io::Error },
    #[error("there is no route to {destination} through {interface}")]
    NoRoute {
        interface: String,
        destination: IpAddr,
    },
    #[error("neighbour {neighbour} did not answer on {interface}")]
    NeighbourSilent {
        interface: String,
        neighbour: IpAddr,
    },
    #[error("{neighbour} did not answer ARP or neighbour discovery on the simulator's bus")]
    DesignSilent { neighbour: IpAddr },
    #[error("cannot attach to a simulation at {}: {cause}", path.display())]
    NoSimulation { path: PathBuf, cause: io::Error },
    #[error("cannot {action} {subject}: {cause}")]
    System {
        action: &'static str,
        subject: String,
        cause: io::Error,
    },
}

/// Whether a NIC's own RoCE can be turned off.
#[derive(Debug)]
pub enum RoceSwitch {
    /// On the device that devlink knows by this name, such as `pci/0000:01:00.0`.
    Devlink(String),
    /// mlx5 refuses `enable_roce` while its ports are aggregated in this bond.
    Bonded(String),
    /// It refuses it too on a port that belongs to another PCI function's RDMA device.
    MultiPortSlave,
    Unknown,
}

impl From<BadAddress> for Problem {
    fn from(BadAddress { address, reason }: BadAddress) -> Problem {
        Problem::BadOwnAddress { address, reason }
    }
}

impl Problem {
    /// Names no option of ours, so it suits any command and the library.
    pub fn fix(&self) -> Option<String> {
        self.fix_with(&[])
    }

    /// For a command that takes these of `--ip` and `--udp-port`.
    pub fn fix_with(&self, options: &[&str]) -> Option<String> {
        let own_address = match options.contains(&"--ip") {
            true => "use an address of our own with --ip, or ",
            false => "",
        };
        Some(match self {
            Self::NoSuchInterface { existing, .. } => {
                format!("use one of these: {}", existing.join(", "))
            }
            Self::NotEthernet { .. } => {
                "use an Ethernet interface: `ip link` marks them link/ether".into()
            }
            Self::NoRawPermission { program } => {
                let program = shell_word(&program.to_string_lossy());
                format!("run as root, or once: sudo setcap cap_net_raw+ep {program}")
            }
            Self::NoTapPermission { interface } => format!(
                "make one that you own: sudo ip tuntap add {interface} mode tap user \"$USER\""
            ),
            Self::NotAFreeTap { .. } => "use a free TAP, or a new name to have one created".into(),
            Self::SwitchedOff { interface } => format!("sudo ip link set {interface} up"),
            Self::NoCarrier { interface } => format!(
                "check the cable and the far end; speed and FEC must agree (ethtool {interface}; \
                 ethtool --show-fec {interface})"
            ),
            Self::MtuTooSmall {
                interface, needed, ..
            } => {
                format!("use a smaller path MTU, or: sudo ip link set {interface} mtu {needed}")
            }
            Self::NoAddress { interface } => {
                format!("{own_address}add one: sudo ip addr add ADDRESS/PREFIX dev {interface}")
            }
            Self::NicConsumesRoce { device, switch, .. } => {
                ways_round_the_nic(device, switch, options)
            }
            Self::RxeOnInterface { device, .. } => {
                format!("{own_address}remove it: sudo rdma link delete {device}")
            }
            Self::PortTaken { port, .. } => format!(
                "{own_address}stop the holder: `sudo ss -ulpn sport = :{port}` \
                 names it, and one with no process is the rdma_rxe module"
            ),
            Self::NotLocal { .. } => {
                "use an address that `ip addr` shows, or any of 127.0.0.0/8".into()
            }
            Self::UdpPortTaken { port, .. } => format!(
                "use another address of this host, or stop the holder: `sudo ss -ulpn sport = :{port}` \
                 names it, and one with no process is the rdma_rxe module"
            ),
            Self::NicDiscards { advice, .. } => (*advice).into(),
            Self::CannotListen { cause, .. } if cause.kind() == io::ErrorKind::AddrInUse => {
                "stop the server that is there (`sudo ss -tlpn` names it), or use --listen".into()
            }
            Self::NoRoute {
                interface,
                destination,
            } => format!(
                "check that {interface} is up with an address in the peer's subnet, or: \
                 sudo ip route add {destination} dev {interface}"
            ),
            Self::NeighbourSilent {
                interface,
                neighbour,
            } => format!(
                "check the address, the cable and the VLAN; for hardware without ARP or ND: \
                 sudo ip neigh replace {neighbour} lladdr MAC dev {interface}"
            ),
            Self::DesignSilent { .. } => "check the address, and that the design is out of reset; \
                if it has no ARP, give its MAC with --mac"
                .into(),
            Self::NoSimulation { cause, .. } if cause.raw_os_error().is_some() => {
                "start the test bench first, with this path in softroce.Cable or softroce_listen"
                    .into()
            }
            Self::BadOwnAddress { .. }
            | Self::CannotListen { .. }
            | Self::NoSimulation { .. }
            | Self::System { .. } => {
                return None;
            }
        })
    }

    /// For `map_err`: "cannot `action` `subject`".
    pub(crate) fn system<E: Into<io::Error>>(
        action: &'static str,
        subject: &str,
    ) -> impl FnOnce(E) -> Self {
        move |cause| Self::System {
            action,
            subject: subject.to_owned(),
            cause: cause.into(),
        }
    }

    pub(super) fn no_raw_permission() -> Self {
        let program = std::env::current_exe().unwrap_or_else(|_| "PROGRAM".into());
        Self::NoRawPermission { program }
    }
}

fn ways_round_the_nic(device: &str, switch: &RoceSwitch, options: &[&str]) -> String {
    let port = match options.contains(&"--udp-port") {
        true => "another UDP port (--udp-port) or ",
        false => "",
    };
    let others = format!(
        "use {port}another NIC, or capture with `tcpdump -i {device}` and run `softroce check` on \
         the file. If `tcpdump -D` does not list {device}, its libpcap was built without \
         libibverbs, as Debian 12's is: use the container mellanox/tcpdump-rdma"
    );
    match switch {
        RoceSwitch::Devlink(devlink) => format!(
            "turn the NIC's RoCE off (this recreates the interface; undo it with `true`):\n  \
             sudo devlink dev param set {devlink} name enable_roce value false cmode driverinit\n  \
             sudo devlink dev reload {devlink}\n\
             or {others}"
        ),
        RoceSwitch::Bonded(bond) => format!(
            "mlx5 refuses to turn RoCE off while its ports are aggregated, so take them out of \
             {bond} first; or {others}"
        ),
        RoceSwitch::MultiPortSlave => {
            format!("mlx5 refuses to turn RoCE off on a multi-port slave, so {others}")
        }
        RoceSwitch::Unknown => others,
    }
}

/// `word` as it must be typed in a shell.
fn shell_word(word: &str) -> String {
    let is_plain = |c: char| c.is_alphanumeric() || "/._-+".contains(c);
    if word.chars().all(is_plain) {
        word.to_owned()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
