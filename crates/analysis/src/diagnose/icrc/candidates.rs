//! Every recipe that gives one packet's ICRC, found by meeting in the middle.
//!
//! Heads run the register forwards to the end of the BTH. Tails run it backwards to there from
//! the value on the wire. A recipe is a head and a tail that arrive at the same register.

use rustc_hash::FxHashMap;

use super::beat::Beat;
use super::field::{self, DONT_FRAGMENT, Edit, Field};
use super::recipe::{Cover, Edits, Engine, Head, Prefix, Recipe, Seed, variant_bit};
use super::sample::Sample;
use super::tail::{Output, Tail};
use crate::wire::register::Rewind;
use crate::wire::{Bth, icrc};

/// The most that a recipe may weigh if it takes a field to have changed.
pub(super) const MAX_WEIGHT_WITH_FIELD: usize = 3;
const ETHERNET_LEN: usize = 14;

/// The widening rounds of a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Round {
    /// The usual single mistakes, which cost little enough to be tried on every queue pair.
    Single,
    /// Up to two mistakes.
    Light,
    /// Single mistakes that are too many to try in combination.
    Rare,
    /// Any number of mistakes.
    Heavy,
    /// A field solved for, and up to two other mistakes.
    Free,
    /// Both the IPv4 ID and the source port solved for.
    IdAndPort,
}

impl Round {
    pub const WIDE: &[Round] = &[
        Round::Light,
        Round::Rare,
        Round::Heavy,
        Round::Free,
        Round::IdAndPort,
    ];
    pub const NARROW: &[Round] = &[Round::Single, Round::IdAndPort];

    /// Mistakes that do not show on this packet are among them: another may show them.
    pub fn recipes(self, sample: &Sample<'_>) -> Vec<Recipe> {
        let fits = |recipe: &Recipe| recipe.fit(sample).is_some();
        match self {
            Round::Single => singles(sample).filter(fits).collect(),
            Round::Light => self.meet_halves(sample, 2),
            Round::Rare => rare().filter(fits).collect(),
            Round::Heavy => self.meet_halves(sample, usize::MAX),
            Round::Free => self.meet_halves(sample, MAX_WEIGHT_WITH_FIELD - 1),
            Round::IdAndPort => id_and_port(sample),
        }
    }

    fn meet_halves(self, sample: &Sample<'_>, max_weight: usize) -> Vec<Recipe> {
        let mut found = Vec::new();
        for engine in Engine::all() {
            let halves = Halves::new(sample, engine, max_weight);
            if self != Round::Free {
                found.extend(halves.meet(|register| register));
                continue;
            }
            for field in Field::FREE {
                let Some(offset) = field.offset(sample) else {
                    continue;
                };
                // The field can make up any difference in the low half, and none in the high.
                let rewind = engine.polynomial.rewind(sample.bth_end() - offset);
                let met = halves.meet(|register| rewind.apply(register) >> 16);
                let free = Some(field);
                found.extend(met.into_iter().map(|recipe| Recipe { free, ..recipe }));
            }
        }
        found
    }
}

fn singles(sample: &Sample<'_>) -> impl Iterator<Item = Recipe> {
    let right = Recipe::default();
    let is_single = |head: &Head| head.is_fcs() || head.unmasked.count_ones() <= 1;
    // With the right tail, only a head that leaves this register can fit.
    let rest = sample.len().saturating_sub(Bth::LEN + icrc::LEN);
    let wanted = (right.head).register(sample, right.edits, right.engine, sample.bth_end())
        ^ Rewind::over(rest).apply(sample.difference());
    let is_cut_in_bth = sample.len() < Bth::LEN + icrc::LEN;
    let heads = heads(sample, right.engine, 1, is_single).into_iter();
    let heads = heads.filter(move |head| is_cut_in_bth || head.register == wanted);
    (heads.map(move |head| Recipe {
        head: head.part,
        ..right
    }))
    .chain(Engine::all().map(move |engine| Recipe { engine, ..right }))
    .chain(Output::all().map(|output| Recipe { output, ..right }))
    .chain(placements(None).map(move |tail| Recipe { tail, ..right }))
    .chain(Field::FREE.map(|field| Recipe {
        free: Some(field),
        ..right
    }))
}

/// One of the two keeps the value that this packet gives, and the other is free in each packet.
fn id_and_port(sample: &Sample<'_>) -> Vec<Recipe> {
    let recipe = |(field, value), (free, _)| Recipe {
        edits: Edits([Some(Edit::Solved(field, value)), None]),
        free: Some(free),
        ..Recipe::default()
    };
    let solved = field::solve_id_and_port(sample);
    solved.map_or(Vec::new(), |[id, port]| {
        vec![recipe(port, id), recipe(id, port)]
    })
}

/// Beats are here as well because dropping one may cut into the headers of a short packet.
pub(super) fn rare() -> impl Iterator<Item = Recipe> {
    let edits = Edit::rare().map(|edit| Recipe {
        edits: Edits([Some(edit), None]),
        ..Recipe::default()
    });
    let beats = Beat::all().map(|beat| Recipe {
        tail: Tail {
            beat: Some(beat),
            ..Tail::default()
        },
        ..Recipe::default()
    });
    edits.chain(beats)
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Half<T> {
    part: T,
    pub weight: usize,
    /// At the end of the BTH.
    pub register: u32,
}

#[derive(Debug)]
pub(super) struct Halves {
    engine: Engine,
    max_weight: usize,
    pub heads: Vec<Half<Head>>,
    /// These also bear the engine's weight and the edits' effect.
    pub tails: Vec<Half<(Tail, Output, Edits)>>,
}

impl Halves {
    pub fn new(sample: &Sample<'_>, engine: Engine, max_weight: usize) -> Halves {
        let engine_weight = engine.causes().count();
        let plain = tails(sample, engine, max_weight - engine_weight);
        let mut tails = Vec::new();
        for edits in edits(sample, engine) {
            let limit = match edits.weight {
                0 => max_weight,
                _ => max_weight.min(MAX_WEIGHT_WITH_FIELD),
            };
            for tail in &plain {
                let weight = engine_weight + edits.weight + tail.weight;
                if weight <= limit {
                    tails.push(Half {
                        part: (tail.part.0, tail.part.1, edits.part),
                        weight,
                        register: tail.register ^ edits.register,
                    });
                }
            }
        }
        Halves {
            engine,
            max_weight,
            heads: heads(sample, engine, max_weight - engine_weight, |_| true),
            tails,
        }
    }

    /// The recipe of two halves, unless it is too heavy.
    pub fn join(&self, head: &Half<Head>, tail: &Half<(Tail, Output, Edits)>) -> Option<Recipe> {
        let weight = head.weight + tail.weight;
        let (tail, output, edits) = tail.part;
        // A CRC of the frame as sent, right after the datagram, is its FCS and no ICRC.
        let is_fcs = head.part.from >= Cover::Ethernet
            && head.part.prefix == Prefix::None
            && head.part.unmasked != 0;
        if is_fcs && tail.uncounted {
            return None;
        }
        let edits_allowed = weight <= MAX_WEIGHT_WITH_FIELD && head.part.from != Cover::Bth;
        (weight <= self.max_weight && (edits_allowed || edits.0 == [None; 2])).then_some(Recipe {
            free: None,
            edits,
            tail,
            head: head.part,
            engine: self.engine,
            output,
        })
    }

    /// The recipes whose halves have the same `key`.
    fn meet(&self, key: impl Fn(u32) -> u32) -> Vec<Recipe> {
        let mut heads = FxHashMap::<u32, Vec<_>>::default();
        for head in &self.heads {
            heads.entry(key(head.register)).or_default().push(head);
        }
        let mut met = Vec::new();
        for tail in &self.tails {
            if let Some(heads) = heads.get(&key(tail.register)) {
                met.extend(heads.iter().filter_map(|head| self.join(head, tail)));
            }
        }
        met
    }
}

fn heads(
    sample: &Sample<'_>,
    engine: Engine,
    max_weight: usize,
    has_wanted_masks: impl Fn(&Head) -> bool,
) -> Vec<Half<Head>> {
    let register = |head: Head| head.register(sample, Edits::default(), engine, sample.bth_end());
    let mut heads = Vec::new();
    for from in covers(sample) {
        let plain = Head {
            from,
            ..Head::default()
        };
        let base = register(plain);
        // The CRC is linear, so masks have the same effect after any seed and prefix.
        let starts: Vec<_> = starts(plain).map(|h| (h, register(h) ^ base)).collect();
        let maskings = maskings(sample, plain).filter(&has_wanted_masks);
        for masked in maskings.filter(|head| head.weight() <= max_weight) {
            let after_masks = register(masked);
            for (start, effect) in &starts {
                let head = Head {
                    prefix: start.prefix,
                    seed: start.seed,
                    ..masked
                };
                let weight = head.weight();
                if weight <= max_weight && (!head.is_fcs() || head.prefix == Prefix::None) {
                    heads.push(Half {
                        part: head,
                        weight,
                        register: after_masks ^ effect,
                    });
                }
            }
        }
    }
    heads
}

fn covers(sample: &Sample<'_>) -> impl Iterator<Item = Cover> {
    let ethernet = sample.has_ethernet.then_some(Cover::Ethernet);
    let untagged = (sample.ip > ETHERNET_LEN).then_some(Cover::UntaggedEthernet);
    [Cover::Ip, Cover::Bth]
        .into_iter()
        .chain(ethernet)
        .chain(untagged)
}

fn starts(plain: Head) -> impl Iterator<Item = Head> {
    [Prefix::Ones, Prefix::None, Prefix::Zeros]
        .into_iter()
        .flat_map(move |prefix| {
            [Seed::Ones, Seed::Zero, Seed::Rxe].map(|seed| Head {
                prefix,
                seed,
                ..plain
            })
        })
}

fn maskings(sample: &Sample<'_>, plain: Head) -> impl Iterator<Item = Head> {
    let covered = (sample.layout.masks())
        .filter(|mask| plain.from != Cover::Bth || mask.offset >= sample.layout.bth_offset)
        .fold(0, |bits, mask| bits | variant_bit(mask.field));
    let subsets = (0..=covered).filter(move |bits| bits & !covered == 0);
    let fcs = (plain.from >= Cover::Ethernet).then_some((Head::NO_MASKS, false));
    subsets
        .flat_map(|unmasked| [(unmasked, false), (unmasked, true)])
        .chain(fcs)
        .map(move |(unmasked, zeros)| Head {
            unmasked,
            zeros,
            ..plain
        })
}

/// Each with the difference that it makes to the register.
fn edits(sample: &Sample<'_>, engine: Engine) -> Vec<Half<Edits>> {
    let register = |edits| Head::default().register(sample, edits, engine, sample.bth_end());
    let base = register(Edits::default());
    let usual = || [None].into_iter().chain(Edit::USUAL.map(Some));
    [None, Some(Edit::Flags(DONT_FRAGMENT))]
        .into_iter()
        .flat_map(|flags| usual().map(move |other| Edits([flags, other])))
        .filter(|edits| edits.iter().all(|edit| edit.changes(sample).count() > 0))
        .map(|edits| Half {
            part: edits,
            weight: edits.iter().count(),
            register: register(edits) ^ base,
        })
        .collect()
}

fn tails(sample: &Sample<'_>, engine: Engine, max_weight: usize) -> Vec<Half<(Tail, Output)>> {
    let outputs = Output::all().map(|output| (output, output.causes().count()));
    // Many tails come to the same bytes, and more to the same end of the frame's own.
    let (mut registers, mut rests) = (FxHashMap::default(), FxHashMap::default());
    let mut tails = Vec::new();
    for tail in every_tail() {
        let weight = tail.causes().count();
        let extent = (weight <= max_weight)
            .then(|| tail.extent(sample, engine))
            .flatten();
        let Some(extent) = extent.filter(|extent| extent.end >= sample.bth_end()) else {
            continue;
        };
        let registers = registers.entry(extent).or_insert_with(|| {
            let rest = &sample.bytes[sample.bth_end()..extent.end];
            let rest = *rests
                .entry(extent.end)
                .or_insert_with(|| engine.feed(0, rest));
            let rest = extent.fill(rest, engine);
            let rewind = engine
                .polynomial
                .rewind(extent.end + extent.filled - sample.bth_end());
            outputs.map(|(output, _)| rewind.apply(output.register(extent.on_wire, engine) ^ rest))
        });
        for (&(output, output_weight), &register) in outputs.iter().zip(registers.iter()) {
            if weight + output_weight <= max_weight {
                tails.push(Half {
                    part: (tail, output),
                    weight: weight + output_weight,
                    register,
                });
            }
        }
    }
    tails
}

/// Stale lanes have too many forms to be tried with an ICRC in the wrong place as well.
fn every_tail() -> impl Iterator<Item = Tail> {
    let beats = [None].into_iter().chain(Beat::all().map(Some));
    (beats.flat_map(placements))
        .filter(|tail| !(tail.is_stale() && (tail.uncounted || tail.before_pad)))
}

fn placements(beat: Option<Beat>) -> impl Iterator<Item = Tail> {
    (0..8).map(move |bits| Tail {
        beat,
        uncounted: bits & 1 != 0,
        before_pad: bits & 2 != 0,
        without_pad: bits & 4 != 0,
    })
}
