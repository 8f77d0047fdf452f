//! What the name of a signal says about it.

use std::sync::LazyLock;

/// A column of a table, or a variable of a waveform.
#[derive(Clone, Debug, Default)]
pub struct Signal {
    /// With its scopes, and without its bit range.
    pub name: String,
    /// A shorter name, for a list of the signals of one bus.
    pub label: String,
    /// How many bytes of `name` are the path of its module. The signals of a bus share that.
    pub scope_len: usize,
    /// How many modules are around it.
    pub depth: usize,
    /// In bits, where it is known.
    pub width: Option<usize>,
    pub low_bit: usize,
}

impl Signal {
    pub fn scope(&self) -> &str {
        &self.name[..self.scope_len]
    }

    pub fn local_name(&self) -> &str {
        &self.name[self.scope_len..]
    }
}

/// What a signal does on its bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Data,
    Keep,
    Strobe,
    /// LiteX: one bit, for the last byte of a packet.
    LastByte,
    Empty,
    /// XGMII: the lanes that hold a control character.
    Control,
    First,
    Last,
    Valid,
    /// GMII: high from the preamble to the FCS.
    Enable,
    /// GMII: the frame is to be discarded.
    Error,
    Ready,
}

const KEYWORDS: [(Role, &[&str]); 12] = [
    (Role::Data, &["data", "txd", "rxd", "mii_d"]),
    (Role::Keep, &["keep"]),
    (Role::Strobe, &["strb"]),
    (Role::LastByte, &["last_be"]),
    (Role::Empty, &["empty", "mty"]),
    (
        Role::Control,
        &["control", "ctrl", "ctl", "txc", "rxc", "mii_c"],
    ),
    (Role::First, &["sop", "startofpacket", "first", "sof"]),
    (Role::Last, &["last", "eop", "eof", "endofpacket"]),
    (Role::Valid, &["valid", "vld", "ena"]),
    (Role::Enable, &["enable", "tx_en", "txen", "rx_dv", "rxdv"]),
    (Role::Error, &["error", "tx_er", "txer", "rx_er", "rxer"]),
    (Role::Ready, &["ready", "rdy"]),
];

/// Words that tell apart the parts of one bus: the records of its two ends, and port directions.
const SIDES: [&str; 17] = [
    "payload", "bits", "master", "slave", "m2s", "s2m", "mosi", "miso", "m", "s", "src", "dst",
    "fwd", "i", "o", "in", "out",
];

impl Role {
    pub fn of(name: &str) -> Option<Role> {
        Keyword::last_in(split_range(name).0).map(|keyword| keyword.role)
    }

    /// Whether a signal of this many bits can have the role.
    pub fn fits(self, width: usize) -> bool {
        match self {
            Self::Data => width > 0 && width.is_multiple_of(8),
            Self::Keep | Self::Strobe | Self::LastByte | Self::Empty | Self::Control => true,
            _ => width == 1,
        }
    }
}

/// A name that holds a keyword.
#[derive(Debug)]
pub struct Name {
    pub role: Role,
    pub keyword: &'static str,
    /// The other words, which the signals of one bus share.
    pub stem: Vec<String>,
    /// A word such as `reg` or `next` follows the keyword, as inside a module.
    pub has_suffix: bool,
}

/// Where a name has one of the [`KEYWORDS`].
struct Keyword {
    role: Role,
    word: &'static str,
    at: usize,
    end: usize,
}

/// One bit for each letter that a text has, in either case.
const fn letters(mut text: &[u8]) -> u32 {
    let mut set = 0;
    while let [byte, rest @ ..] = text {
        (set, text) = (
            set | (byte.is_ascii_alphabetic() as u32) << (*byte & 31),
            rest,
        );
    }
    set
}

impl Keyword {
    /// Of two in one place, the longer.
    fn last_in(name: &str) -> Option<Keyword> {
        /// A log has names on every line, and their letters rule out most keywords.
        static WITH_LETTERS: LazyLock<Vec<(u32, Role, &str)>> = LazyLock::new(|| {
            let of_role = |&(role, words): &(Role, &'static [&str])| {
                (words.iter()).map(move |word| (letters(word.as_bytes()), role, *word))
            };
            KEYWORDS.iter().flat_map(of_role).collect()
        });
        let leaf = name
            .bytes()
            .rposition(|byte| byte == b'/')
            .map_or(0, |at| at + 1);
        let (bytes, absent) = (name.as_bytes(), !letters(name.as_bytes()));
        let has = |at: usize, word: &str| {
            (bytes.get(at..at + word.len()))
                .is_some_and(|it| it.eq_ignore_ascii_case(word.as_bytes()))
        };
        let possible = WITH_LETTERS.iter().filter(|(set, ..)| set & absent == 0);
        let found = possible.filter_map(|&(_, role, word)| {
            let at = (leaf..bytes.len()).rfind(|&at| has(at, word))?;
            // LBUS has `datain0` and `eopout3`.
            let side = ["in", "out"]
                .into_iter()
                .find(|side| has(at + word.len(), side));
            let end = at + word.len() + side.map_or(0, str::len);
            let is_word = !name[end..].starts_with(char::is_alphabetic);
            is_word.then_some(Keyword {
                role,
                word,
                at,
                end,
            })
        });
        found.max_by_key(|it| (it.end, it.word.len(), it.at))
    }
}

impl Name {
    /// The last keyword counts.
    pub fn parse(name: &str) -> Option<Name> {
        let Keyword {
            role,
            word: keyword,
            at,
            end,
        } = Keyword::last_in(name)?;
        let (mut stem, suffix) = (words(&name[..at]), words(&name[end..]));
        stem.pop_if(|word| word == "t");
        // GMII's names hold the direction.
        let side = ["tx", "rx"]
            .into_iter()
            .find(|side| keyword.starts_with(side));
        stem.extend(side.map(str::to_owned));
        let has_suffix = suffix
            .iter()
            .any(|word| !is_number(word) && !SIDES.contains(&&**word));
        stem.extend(suffix);
        Some(Name {
            role,
            keyword,
            stem,
            has_suffix,
        })
    }

    /// The stem without the words that differ between the ends of a bus.
    pub fn loose_stem(&self) -> Vec<&str> {
        let words = self.stem.iter().map(String::as_str);
        words.filter(|word| !SIDES.contains(word)).collect()
    }

    /// The stem of a port that points the other way: `i_tx_tready` belongs to `o_tx_tdata`.
    pub fn opposite_stem(&self) -> Vec<String> {
        let opposite = |word: &String| match word.as_str() {
            "i" => "o".to_owned(),
            "o" => "i".to_owned(),
            _ => word.clone(),
        };
        self.stem.iter().map(opposite).collect()
    }
}

pub fn is_number(word: &str) -> bool {
    word.bytes().all(|byte| byte.is_ascii_digit())
}

/// In lower case. A capital letter after a small one begins a word.
fn words(text: &str) -> Vec<String> {
    let (mut words, mut previous) = (Vec::<String>::new(), '_');
    for letter in text.chars() {
        if letter.is_alphanumeric() {
            if !previous.is_alphanumeric() || (previous.is_lowercase() && letter.is_uppercase()) {
                words.push(String::new());
            }
            words
                .last_mut()
                .into_iter()
                .for_each(|word| word.push(letter.to_ascii_lowercase()));
        }
        previous = letter;
    }
    // GHDL writes `txMaster` in lower case.
    let split = |word: String| {
        let side = ["master", "slave"]
            .into_iter()
            .find(|it| word.ends_with(it));
        let (name, side) = word.split_at(word.len() - side.map_or(0, str::len));
        [name, side].map(str::to_owned)
    };
    let words = words.into_iter().flat_map(split);
    words.filter(|word| !word.is_empty()).collect()
}

/// A name without `[63:0]`, `[63..0]` or `(63 downto 0)`, and that range's lowest bit and width.
pub fn split_range(label: &str) -> (&str, Option<(usize, usize)>) {
    let split = || {
        let (name, range) = label
            .trim()
            .strip_suffix([']', ')'])?
            .rsplit_once(['[', '('])?;
        let range = range.to_ascii_lowercase();
        let (high, low) = [":", "..", "downto", "to"]
            .iter()
            .find_map(|between| range.split_once(between))?;
        let (high, low): (u16, u16) = (high.trim().parse().ok()?, low.trim().parse().ok()?);
        let range = (high.min(low).into(), usize::from(high.abs_diff(low)) + 1);
        Some((name.trim_end(), Some(range)))
    };
    split().unwrap_or((label.trim(), None))
}

pub fn is_clock(signal: &Signal) -> bool {
    let name = signal.local_name().to_ascii_lowercase();
    let leaf = name.rsplit('/').next().unwrap_or_default();
    signal.width.is_none_or(|width| width == 1) && (leaf.contains("clk") || leaf.contains("clock"))
}

/// Whether the name of a port says that data comes in there.
pub fn is_input(name: &str) -> bool {
    const INWARD: [&str; 6] = ["s", "i", "in", "rx", "sink", "slave"];
    const OUTWARD: [&str; 5] = ["m", "o", "out", "source", "master"];
    let words = words(name);
    let has = |list: &[&str]| words.iter().any(|word| list.contains(&&**word));
    has(&INWARD) && !has(&OUTWARD)
}

pub fn shared_prefix(a: &str, b: &str) -> usize {
    a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count()
}
