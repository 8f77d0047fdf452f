//! Opens the link and the listener that the options ask for, and checks the set-up.

use std::net::{IpAddr, SocketAddr};

use softroce_io::{Attachment, LinkOptions, Place, Runtime, Sharing};

use super::arguments::{Arguments, Listen};
use crate::cli::exit::Failure;
use crate::connect::handshake::cores::tcp_port;
use crate::connect::spec::{Declared, QpSpec};
use crate::endpoint::Medium;
use crate::endpoint::events::Notice;
use crate::link::Offload;
use crate::link::{KernelTcp, Problem, raw_permission};
use crate::responder::{Handshakes, notice_of};
use crate::wire::Transport;

#[derive(Debug)]
pub struct OpenLink {
    pub attachment: Attachment,
    /// Those of the threads beside the first.
    pub others: Vec<Attachment>,
    pub runtime: Runtime,
    pub handshakes: Handshakes,
    /// Where handshakes are taken, in words.
    pub listening: Option<String>,
    /// What may keep packets from us, or from being checked.
    pub problems: Vec<Notice>,
}

impl OpenLink {
    pub fn open(arguments: &Arguments, declared: &Declared) -> Result<OpenLink, Failure> {
        let name = arguments.place();
        let place = match (&arguments.sim, &arguments.tap) {
            (Some(path), _) => Place::Simulator(path.clone()),
            (None, Some(_)) => Place::Tap(name.clone()),
            (None, None) => Place::Interface(name.clone()),
        };
        let connected = (declared.qps.iter()).filter(|qp| qp.transport != Transport::Ud);
        let mtus = connected.map(|qp| qp.mtu.unwrap_or(QpSpec::DEFAULT_MTU));
        let options = LinkOptions {
            own_addresses: arguments.ip.clone(),
            udp_port: arguments.udp_port,
            ring_bytes: arguments.ring as usize,
            hears_strays: true,
            offload: match arguments.offload.into() {
                // Before XDP the kernel splits joined frames, and gives each segment a UDP checksum.
                Offload::Agreed if arguments.xdp => Offload::Off,
                offload => offload,
            },
            path_mtu: mtus.chain(arguments.mtu).max(),
            ..LinkOptions::new(place, Sharing::Rest)
        };
        let opened = options.open_for_threads(arguments.threads, arguments.xdp, fastrand::u64(..));
        let (opened, others) = opened.map_err(Failure::with_fix)?;
        if let Some(share) = &opened.share {
            let mut qpns = declared.qps.iter().map(|qp| qp.qpn);
            (qpns.try_for_each(|qpn| share.reserve(qpn))).map_err(Failure::with_fix)?;
        }
        let attachment = &opened.attachment;
        attachment.check_marking(arguments.marking.into())?;
        let of_kernel = attachment.interface.iter().flat_map(|it| it.addresses());
        if let Some((taken, _)) = { of_kernel }.find(|(address, _)| arguments.ip.contains(address))
        {
            return Err(format!(
                "--ip {taken}: the kernel has that address on {name}; leave --ip out, or pick a free one"
            )
            .into());
        }
        let mut problems = Vec::from_iter(opened.problems.iter().map(notice_of));
        if matches!(attachment.medium, Medium::Udp) {
            problems.push(on_udp(&name, opened.caveat(), opened.lacks_rights));
        }
        let mut link = OpenLink {
            attachment: opened.attachment,
            others,
            runtime: opened.runtime,
            handshakes: None,
            listening: None,
            problems,
        };
        let Listen { address, port } = arguments.listen.unwrap_or_default();
        let port = port.unwrap_or(tcp_port(arguments.handshake.as_ref()));
        match arguments.listen {
            Some(_) => (link.listen(&name, address, port)).map_err(Failure::with_fix)?,
            None if declared.qps.is_empty() => {
                let problem = link.listen(&name, address, port).err();
                link.problems.extend(problem.as_ref().map(notice_of));
            }
            None => {}
        }
        Ok(link)
    }

    fn listen(&mut self, name: &str, address: Option<IpAddr>, port: u16) -> Result<(), Problem> {
        self.handshakes = match (&mut self.attachment.medium, address) {
            (Medium::Own { stack, .. }, _)
                if address.is_none_or(|address| stack.addresses().contains(&address)) =>
            {
                stack.listen(port);
                None
            }
            (_, Some(address)) => Some(KernelTcp::on_address(SocketAddr::new(address, port))?),
            (_, None) => Some(KernelTcp::on_interface(name, port)?),
        };
        self.listening = Some(address.map_or(format!("port {port}"), |address| {
            SocketAddr::new(address, port).to_string()
        }));
        Ok(())
    }
}

/// What cannot be checked through UDP sockets.
fn on_udp(name: &str, caveat: Option<&str>, lacks_rights: bool) -> Notice {
    let unseen = "MACs, VLAN tags and frames that the kernel drops are not seen";
    let unchecked = caveat.map_or(unseen.to_owned(), |caveat| format!("{unseen}; {caveat}"));
    match raw_permission().err().filter(|_| lacks_rights) {
        Some(problem) => Notice {
            fix: problem.fix(),
            ..Notice::warning(format!(
                "no raw-socket rights, so {name} is used through UDP sockets: {unchecked}"
            ))
        },
        None => Notice::note(format!("{name} is used through UDP sockets: {unchecked}")),
    }
}
