//! Tries every byte order and first header on some rows, and keeps the best.

use super::assemble::Assembler;
use super::layout::{Layout, Lead, Order};
use super::row::{Event, Framing, Keep, Row};
use super::score::{self, CONVINCING};
use crate::capture::remarks::Remarks;
use crate::capture::{LaneOrder, Options};
use crate::wire::{Bth, Start};

/// What is known of the rows before their bytes are looked at.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub framing: Framing,
    pub is_bus: bool,
    /// A bus whose protocol leaves open which end of a word is sent first.
    pub has_lanes: bool,
    /// The length of a row that may have been printed again while the bus stalled.
    pub beat_len: usize,
    /// What each packet earns for the control signals that the reading explains.
    pub credit: u32,
}

/// How well a layout fits.
#[derive(Debug, Default)]
pub struct Trial {
    pub score: u32,
    /// How many packets are plausible, and how many are not.
    pub packets: usize,
    others: usize,
    /// Some packet has headers that are not there by chance.
    is_convincing: bool,
    starts_at_bth: bool,
    icrc_votes: i32,
    pub rows: usize,
}

impl Trial {
    /// A BTH is too little evidence to compete with other headers.
    pub fn rank(&self) -> (bool, u32, bool) {
        let is_sure = self.score > 0 && !self.starts_at_bth;
        (is_sure, self.score, self.rows > 0)
    }

    /// Whether the rows hold packets, and not other data that now and then looks like one.
    pub fn is_sure(&self) -> bool {
        self.is_convincing || (self.starts_at_bth && self.packets > self.others)
    }
}

/// The first layout wins a tie.
pub fn best_layout(events: &[Event], shape: Shape, options: &Options) -> (Layout, Trial) {
    let layouts = layouts(shape, events, options).into_iter().rev();
    let trials = layouts.map(|layout| (layout, try_layout(events, layout, shape)));
    let best = trials.max_by_key(|(_, trial)| trial.rank());
    let (mut layout, trial) = best.expect("every option leaves a layout");
    layout.lacks_icrc = trial.icrc_votes < 0;
    (layout, trial)
}

pub fn rows(events: &[Event]) -> impl Iterator<Item = &Row> {
    events.iter().filter_map(|event| match event {
        Event::Row(row) => Some(row),
        _ => None,
    })
}

fn layouts(shape: Shape, events: &[Event], options: &Options) -> Vec<Layout> {
    let mut leads = [Start::Ethernet, Start::Ip, Start::Grh, Start::Bth]
        .map(Lead::Header)
        .to_vec();
    leads.push(Lead::Preamble);
    if !shape.is_bus {
        leads.extend([Lead::CookedV1, Lead::CookedV2]);
    }
    if let Some(start) = options.start {
        leads.retain(|lead| {
            *lead == Lead::Header(start) || (start, *lead) == (Start::Ethernet, Lead::Preamble)
        });
    }
    // tkeep's bit 0 is the first byte's, unless the masks that are not full say otherwise.
    let anchor = |row: &Row| match &row.keep {
        Some(Keep::Mask(bits)) => i32::from(bits[bits.len() - 1]) - i32::from(bits[0]),
        _ => 0,
    };
    let keep_from_end = rows(events).map(anchor).sum::<i32>() > 0;
    let has_partial_masks = rows(events).any(|row| anchor(row) != 0);
    let mut layouts = Vec::new();
    for keep_from_end in [keep_from_end, !keep_from_end]
        .into_iter()
        .take(1 + usize::from(has_partial_masks))
    {
        for order in orders(shape, events, options) {
            layouts.extend(leads.iter().map(|&lead| Layout {
                order,
                keep_from_end,
                lead,
                lacks_icrc: false,
            }));
        }
    }
    layouts
}

fn orders(shape: Shape, events: &[Event], options: &Options) -> Vec<Order> {
    if shape.is_bus && !shape.has_lanes {
        return vec![Order::AsPrinted];
    }
    let has_words = rows(events).any(|row| 1 < row.group && row.group < row.bytes.len());
    let mut right = match options.bus_bytes {
        Some(unit) if !shape.is_bus => vec![Order::Reversed(unit)],
        _ if has_words => vec![Order::WordsReversed, Order::RowReversed],
        _ => vec![Order::RowReversed],
    };
    match options.lane_order {
        Some(LaneOrder::FirstByteLeft) => vec![Order::AsPrinted],
        Some(LaneOrder::FirstByteRight) => right,
        None => {
            right.insert(0, Order::AsPrinted);
            right.extend(has_words.then_some(Order::LastWordFirst));
            right
        }
    }
}

pub fn try_layout(events: &[Event], layout: Layout, shape: Shape) -> Trial {
    let (mut assembler, mut remarks) = (Assembler::new(layout, shape.framing), Remarks::default());
    let mut trial = Trial {
        rows: rows(events).count(),
        starts_at_bth: layout.lead == Lead::Header(Start::Bth),
        ..Trial::default()
    };
    // A reading that runs into a limit is judged by the packets before it.
    let _ = events
        .iter()
        .try_for_each(|event| assembler.take(event, &mut remarks));
    assembler.finish(&mut remarks);
    let (mut previous, mut previous_score) = (Vec::new(), 0);
    let mut penalty = 0;
    while let Some(packet) = assembler.pop() {
        if trial.starts_at_bth && packet.bytes.len() == packet.original_len {
            trial.icrc_votes += score::icrc_vote(&packet.bytes);
        }
        let score = score::packet(&packet.bytes, layout.lead);
        if score == 0 {
            trial.others += 1;
            continue;
        }
        // A reading that overlooks valid sees the beat that waits on an idle bus again and again.
        let mut beats = packet.bytes.chunks(shape.beat_len.max(1));
        if shape.is_bus && shape.beat_len > Bth::LEN && beats.next() == beats.next() {
            penalty += score + shape.credit;
            continue;
        }
        trial.is_convincing |= score::headers(&packet.bytes, layout.lead) >= CONVINCING;
        // A reading that overlooks a stall sees a first beat twice, and must not gain by it.
        let score = score + shape.credit;
        let is_repeat = previous.len() <= shape.beat_len && packet.bytes.starts_with(&previous);
        let counted = if is_repeat { previous_score } else { 0 };
        trial.score += score.saturating_sub(counted);
        trial.packets += 1;
        (previous, previous_score) = (packet.bytes, score);
    }
    trial.score = trial.score.saturating_sub(penalty).max(trial.score.min(1));
    trial
}
