//! What the kernel says of a network interface.

use super::Problem;
use super::netlink::{Netlink, attribute};
use crate::endpoint::framer::Marking;
use crate::wire::Mac;
use netlink_packet_core::Emitable;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};
use std::io;
use std::net::IpAddr;

/// An interface at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    /// The kernel's number for it. It changes if the interface is deleted and created again.
    pub index: u32,
    pub mac: Mac,
    /// The longest IP packet that it carries, in bytes.
    pub mtu: usize,
    pub state: LinkState,
    /// Whether its frames start with an Ethernet header, as the loopback's do too.
    pub is_ethernet: bool,
}

/// Whether an interface can carry frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkState {
    Up,
    /// It is set up, but has no cable or no link partner.
    NoCarrier,
    /// It is set down, as by `ip link set IF down`.
    SwitchedOff,
}

/// Each with the index of its interface, and the length of its prefix.
fn addresses() -> impl Iterator<Item = (u32, (IpAddr, u8))> {
    let entries = Netlink::dump(Message::GetAddress(AddressMessage::default()));
    entries.into_iter().flatten().filter_map(|message| {
        let Message::NewAddress(entry) = message else {
            return None;
        };
        // On a point-to-point link, `Address` is the peer's.
        let address = attribute!(entry, AddressAttribute::Local(address) => *address)
            .or(attribute!(entry, AddressAttribute::Address(address) => *address));
        Some((entry.header.index, (address?, entry.header.prefix_len)))
    })
}

impl Interface {
    /// Refuses a priority that would not reach the wire from here.
    pub fn check_marking(&self, marking: Marking) -> Result<(), String> {
        let obstacle = marking.vlan_priority.and_then(|_| self.priority_obstacle());
        obstacle.map_or(Ok(()), |why| {
            Err(format!("cannot set a VLAN priority: {why}"))
        })
    }

    /// The interface of this name. The error lists those that exist.
    pub fn find(name: &str) -> Result<Self, Problem> {
        let missing = || Problem::NoSuchInterface {
            name: name.to_owned(),
            existing: Self::all().into_iter().flatten().map(|i| i.name).collect(),
        };
        let found = Self::by_name(name).map_err(Problem::system("look up", name))?;
        found.ok_or_else(missing)
    }

    /// Every interface of this network namespace.
    pub fn all() -> io::Result<Vec<Self>> {
        let links = Netlink::dump(Message::GetLink(LinkMessage::default()))?;
        Ok(links.iter().filter_map(Self::from_message).collect())
    }

    pub(super) fn by_name(name: &str) -> io::Result<Option<Self>> {
        if name.len() >= libc::IFNAMSIZ {
            return Ok(None);
        }
        let mut request = LinkMessage::default();
        request.attributes.push(LinkAttribute::IfName(name.into()));
        match Netlink::get(Message::GetLink(request)) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
            // The kernel also takes an alternative name.
            link => Ok(Self::from_message(&link?).filter(|found| found.name == name)),
        }
    }

    pub(super) fn from_message(message: &Message) -> Option<Self> {
        let (Message::NewLink(link) | Message::DelLink(link)) = message else {
            return None;
        };
        // A bridge reports on its ports in messages of the same kind, under its own family.
        if link.header.interface_family != AddressFamily::Unspec {
            return None;
        }
        let mac = attribute!(link, LinkAttribute::Address(bytes) => bytes[..].try_into().ok());
        let has = |flag| link.header.flags.contains(flag);
        Some(Self {
            name: attribute!(link, LinkAttribute::IfName(name) => name.clone())?,
            index: link.header.index,
            mac: Mac(mac.flatten().unwrap_or_default()),
            mtu: attribute!(link, LinkAttribute::Mtu(mtu) => *mtu as usize)?,
            state: match (has(LinkFlags::Up), has(LinkFlags::LowerUp)) {
                (false, _) => LinkState::SwitchedOff,
                (_, false) => LinkState::NoCarrier,
                _ => LinkState::Up,
            },
            is_ethernet: [LinkLayerType::Ether, LinkLayerType::Loopback]
                .contains(&link.header.link_layer_type),
        })
    }

    /// The kernel's addresses on it now, each with the length of its prefix.
    pub fn addresses(&self) -> Vec<(IpAddr, u8)> {
        let own = addresses().filter(|(index, _)| *index == self.index);
        own.map(|(_, address)| address).collect()
    }

    /// The addresses of all interfaces, in the order of those.
    pub fn all_addresses() -> impl Iterator<Item = IpAddr> {
        let mut all = Vec::from_iter(addresses());
        all.sort_by_key(|(index, _)| *index);
        all.into_iter().map(|(_, (address, _))| address)
    }

    /// Why frames that we tag with a priority cannot leave here with it, if they cannot.
    pub fn priority_obstacle(&self) -> Option<String> {
        let name = &self.name;
        self.is_of_kind(InfoKind::Vlan).then(|| {
            format!(
                "{name} is a VLAN device, whose tag the kernel writes; set the priority with \
                 `ip link set {name} type vlan egress-qos-map 0:PRIORITY`"
            )
        })
    }

    pub(super) fn is_veth(&self) -> bool {
        self.is_of_kind(InfoKind::Veth)
    }

    fn is_of_kind(&self, kind: InfoKind) -> bool {
        self.describe().is_ok_and(|link| {
            attribute!(link, LinkAttribute::LinkInfo(info) => info)
                .is_some_and(|info| info.contains(&LinkInfo::Kind(kind)))
        })
    }

    fn describe(&self) -> io::Result<LinkMessage> {
        let mut request = LinkMessage::default();
        request.header.index = self.index;
        match Netlink::get(Message::GetLink(request))? {
            Message::NewLink(link) => Ok(link),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    /// The words of its `struct rtnl_link_stats64`.
    pub(super) fn statistics(&self) -> io::Result<Vec<u64>> {
        let counters = attribute!(self.describe()?, LinkAttribute::Stats64(counters) => *counters);
        let counters = counters.unwrap_or_default();
        let mut bytes = vec![0; counters.buffer_len()];
        counters.emit(&mut bytes);
        Ok(Vec::from_iter(
            bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use softroce_testing::namespace::{in_namespace, ip, veth};
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;
    use std::process::Command;

    #[softroce_testing::needs(namespaces)]
    #[test]
    fn addresses_are_our_own_also_under_an_alias_or_with_a_peer() {
        in_namespace(|| {
            veth();
            ip("address add 198.18.0.1 peer 198.18.0.2 dev near; \
                address add 198.18.1.1/24 dev near label near:1; \
                address add 198.18.2.1/24 dev far");
            assert_eq!(
                Interface::find("near").unwrap().addresses(),
                [([198, 18, 0, 1].into(), 32), ([198, 18, 1, 1].into(), 24)]
            );
        });
    }

    #[softroce_testing::needs(namespaces)]
    #[test]
    fn an_attribute_that_cannot_be_parsed_does_not_hide_its_interface() {
        in_namespace(|| {
            veth();
            let mut describe = Command::new("ip");
            describe.args(["link", "set", "near", "alias"]);
            let latin_1 = OsStr::from_bytes(b"B\xfcro");
            assert!(describe.arg(latin_1).status().unwrap().success());
            assert_eq!(Interface::find("near").unwrap().mtu, 4200);
        });
    }
}
