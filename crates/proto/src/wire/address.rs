//! MAC addresses, VLAN tags and GIDs.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

/// An Ethernet address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    pub const ZERO: Mac = Mac([0; 6]);
    /// That of both ends, in a frame that was made up for a link without MACs.
    pub const MADE_UP: Mac = Mac([0x02, 0, 0, 0, 0, 0]);
    pub const BROADCAST: Mac = Mac([0xff; 6]);

    /// True of the broadcast address too.
    pub const fn is_multicast(self) -> bool {
        self.0[0] & 1 != 0
    }

    /// Where frames for an IP multicast group go.
    pub fn of_group(group: IpAddr) -> Mac {
        match group {
            IpAddr::V4(group) => {
                let [_, b, c, d] = group.octets();
                Mac([0x01, 0x00, 0x5e, b & 0x7f, c, d])
            }
            IpAddr::V6(group) => {
                let [.., a, b, c, d] = group.octets();
                Mac([0x33, 0x33, a, b, c, d])
            }
        }
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Mac {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 6];
        hex::decode_to_slice(text.trim().replace([':', '-', '.'], ""), &mut bytes)
            .map_err(|_| "a MAC address is six hex bytes, such as 02:00:00:00:00:01")?;
        Ok(Mac(bytes))
    }
}

/// One 802.1Q or 802.1ad tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Vlan {
    pub tpid: u16,
    /// Priority, drop eligibility and the VLAN's number.
    pub tci: u16,
}

impl Vlan {
    pub const LEN: usize = 4;
    pub const TPIDS: [u16; 3] = [0x8100, 0x88a8, 0x9100];

    pub const fn new(id: u16) -> Vlan {
        Vlan {
            tpid: Self::TPIDS[0],
            tci: id,
        }
    }

    pub const fn id(self) -> u16 {
        self.tci & 0x0fff
    }
}

/// A frame's tags, outermost first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Vlans {
    tags: [Vlan; 2],
    len: u8,
}

impl Vlans {
    pub const NONE: Vlans = Vlans {
        tags: [Vlan { tpid: 0, tci: 0 }; 2],
        len: 0,
    };

    /// Adds an inner tag. `None` if there are two already.
    pub fn with(mut self, tag: Vlan) -> Option<Vlans> {
        *self.tags.get_mut(usize::from(self.len))? = tag;
        self.len += 1;
        Some(self)
    }

    pub fn as_slice(&self) -> &[Vlan] {
        &self.tags[..usize::from(self.len)]
    }
}

impl From<Vlan> for Vlans {
    fn from(tag: Vlan) -> Vlans {
        Vlans {
            tags: [tag, Vlan::default()],
            len: 1,
        }
    }
}

/// A RoCE address: an IPv6 address, or an IPv4 one as `::ffff:a.b.c.d`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    #[inline]
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    pub fn is_zero(self) -> bool {
        self.ip().is_unspecified()
    }

    pub fn is_link_local(self) -> bool {
        Ipv6Addr::from(self.0).is_unicast_link_local()
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Gid {
        Gid(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        })
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
