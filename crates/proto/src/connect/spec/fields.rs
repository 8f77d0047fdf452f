//! `name=value` lists and the values in them.

use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use crate::rules::Access;
use crate::wire::{Mtu, Psn, Qpn, Transport};

/// Values by name. Every name is a known one, and none appears twice.
pub(crate) struct Fields(Vec<(&'static str, String)>);

impl Fields {
    pub fn new<'a>(
        pairs: impl IntoIterator<Item = (&'a str, String)>,
        known: &[&'static str],
    ) -> Result<Fields, String> {
        let mut fields = Vec::new();
        for (name, value) in pairs {
            let plain = name.trim().to_lowercase().replace('_', "-");
            let Some(name) = known.iter().copied().find(|known| *known == plain) else {
                return Err(format!(
                    "unknown field '{}'; the fields are {}",
                    name.trim(),
                    known.join(", ")
                ));
            };
            if fields.iter().any(|(earlier, _)| *earlier == name) {
                return Err(format!("{name} is given twice"));
            }
            fields.push((name, value.trim().to_owned()));
        }
        Ok(Fields(fields))
    }

    pub fn from_option(text: &str, known: &[&'static str]) -> Result<Fields, String> {
        Fields::new(Fields::pairs(text)?, known)
    }

    pub fn pairs(text: &str) -> Result<Vec<(&str, String)>, String> {
        let pairs = text
            .split(',')
            .filter(|pair| !pair.trim().is_empty())
            .map(|pair| {
                let (name, value) = pair
                    .split_once('=')
                    .ok_or_else(|| format!("'{}' is not name=value", pair.trim()))?;
                Ok((name, value.to_owned()))
            });
        pairs.collect()
    }

    pub fn optional<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, String> {
        let value = self
            .0
            .iter()
            .find(|(given, _)| *given == name)
            .map(|(_, value)| value);
        value
            .map(|value| parse(value).map_err(|why| format!("{name}={value}: {why}")))
            .transpose()
    }

    pub fn required<T>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, String> {
        self.optional(name, parse)?
            .ok_or_else(|| format!("{name} is missing"))
    }
}

/// Each pair after a comma.
impl fmt::Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.0.iter()).try_for_each(|(name, value)| write!(f, ",{name}={value}"))
    }
}

/// One of `names`, which an error calls the `plural`.
pub(crate) fn parse_name<T: Copy>(
    text: &str,
    plural: &str,
    names: &[(&str, T)],
) -> Result<T, String> {
    let plain = text.trim().to_lowercase().replace('_', "-");
    let found = names.iter().find(|(name, _)| *name == plain);
    found.map(|(_, value)| *value).ok_or_else(|| {
        let names: Vec<_> = names.iter().map(|(name, _)| *name).collect();
        format!("the {plural} are {}", names.join(", "))
    })
}

fn parse_scaled<T: TryFrom<u64> + Into<u64>>(
    digits: &str,
    shift: u32,
    max: T,
) -> Result<T, String> {
    let plain = digits.trim().to_lowercase().replace('_', "");
    let (digits, radix) = plain
        .strip_prefix("0x")
        .map_or((plain.as_str(), 10), |hex| (hex, 16));
    if digits.is_empty() || !digits.chars().all(|digit| digit.is_digit(radix)) {
        return Err("not a number; write it in decimal, or in hex after 0x".to_owned());
    }
    let max = max.into();
    u64::from_str_radix(digits, radix)
        .ok()
        .and_then(|value| value.checked_mul(1 << shift))
        .filter(|value| *value <= max)
        .and_then(|value| T::try_from(value).ok())
        .ok_or_else(|| {
            if max < 256 {
                format!("at most {max}")
            } else {
                format!("at most {max:#x}")
            }
        })
}

/// Decimal, or hex after `0x`.
pub fn parse_number<T: TryFrom<u64> + Into<u64>>(text: &str, max: T) -> Result<T, String> {
    parse_scaled(text, 0, max)
}

/// A number that may end in K, M or G, which are powers of 1024.
pub fn parse_size<T: TryFrom<u64> + Into<u64>>(text: &str, max: T) -> Result<T, String> {
    let text = text.trim().to_lowercase();
    let scaled = [("k", 10), ("m", 20), ("g", 30)]
        .into_iter()
        .find_map(|(unit, shift)| {
            let digits = ["", "b", "ib"]
                .into_iter()
                .find_map(|tail| text.strip_suffix(tail)?.strip_suffix(unit))?;
            Some((digits, shift))
        });
    let (digits, shift) = scaled.unwrap_or((&text, 0));
    parse_scaled(digits, shift, max)
}

/// A size that is not zero.
pub fn parse_count(text: &str, max: u64) -> Result<u64, String> {
    Some(parse_size(text, max)?)
        .filter(|count| *count > 0)
        .ok_or_else(|| "at least 1".to_owned())
}

pub fn parse_port(text: &str) -> Result<u16, String> {
    Some(parse_number(text, u16::MAX)?)
        .filter(|port| *port > 0)
        .ok_or_else(|| "0 is not a port".to_owned())
}

pub fn parse_qpn(text: &str) -> Result<Qpn, String> {
    let qpn = Qpn::new(parse_number(text, Qpn::MAX)?);
    let reserved = "0 is invalid, 1 is the connection manager's and 0xffffff means multicast";
    if qpn.is_ordinary() {
        Ok(qpn)
    } else {
        Err(reserved.to_owned())
    }
}

pub fn parse_psn(text: &str) -> Result<Psn, String> {
    parse_number(text, Psn::MAX).map(Psn::new)
}

pub fn parse_mtu(text: &str) -> Result<Mtu, String> {
    let bytes = parse_size(text, u64::MAX).ok();
    bytes
        .and_then(Mtu::from_bytes)
        .ok_or_else(|| "a path MTU is 256, 512, 1024, 2048 or 4096".to_owned())
}

/// An IP address, or a GID that holds one.
pub fn parse_address(text: &str) -> Result<IpAddr, String> {
    text.trim()
        .parse()
        .map(|ip: IpAddr| ip.to_canonical())
        .map_err(|_| "not an IPv4 or IPv6 address".to_owned())
}

/// Seconds, or a number with ns, us, ms, s, m or h.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_lowercase();
    let units = [
        ("ns", 1e-9),
        ("us", 1e-6),
        ("ms", 0.001),
        ("s", 1.0),
        ("m", 60.0),
        ("h", 3600.0),
        ("", 1.0),
    ];
    let seconds = units.into_iter().find_map(|(unit, scale)| {
        Some(text.strip_suffix(unit)?.trim().parse::<f64>().ok()? * scale)
    });
    let duration = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| "not a time, such as 30, 1.5s or 200ms".to_owned())
}

pub fn parse_transport(text: &str) -> Result<Transport, String> {
    [Transport::Rc, Transport::Uc, Transport::Ud]
        .into_iter()
        .find(|transport| transport.to_string().eq_ignore_ascii_case(text))
        .ok_or_else(|| "the types are rc, uc and ud".to_owned())
}

const ACCESS_LETTERS: [(char, Access); 3] = [
    ('r', Access::REMOTE_READ),
    ('w', Access::REMOTE_WRITE),
    ('a', Access::REMOTE_ATOMIC),
];

pub fn parse_access(text: &str) -> Result<Access, String> {
    if text.eq_ignore_ascii_case("none") {
        return Ok(Access::empty());
    }
    let right = |given: char| {
        let known = ACCESS_LETTERS
            .iter()
            .find(|(letter, _)| given.eq_ignore_ascii_case(letter));
        (known.map(|(_, right)| *right))
            .ok_or_else(|| "the letters are r (read), w (write) and a (atomic)".to_owned())
    };
    text.chars().map(right).collect()
}

pub fn access_letters(access: Access) -> String {
    let granted = ACCESS_LETTERS
        .iter()
        .filter(|(_, right)| access.contains(*right));
    let letters: String = granted.map(|(letter, _)| letter).collect();
    if letters.is_empty() {
        "none".to_owned()
    } else {
        letters
    }
}
