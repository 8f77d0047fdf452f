//! Two rates, measured in turn.

use anyhow::Result;

/// The median, the least and the greatest.
fn spread(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [
        values[values.len() / 2],
        values[0],
        values[values.len() - 1],
    ]
}

/// A name, and what measures its packets a second once.
pub type Side<'a> = (&'a str, &'a mut dyn FnMut() -> Result<f64>);

/// The ratio is taken round by round, so that a change in the machine's load hits both sides.
pub fn compare(title: &str, rounds: u32, ours: Side<'_>, yardstick: Side<'_>) -> Result<()> {
    println!("{title}: median (least to greatest) of {rounds}");
    let rates = (0..rounds)
        .map(|_| Ok([ours.1()?, yardstick.1()?]))
        .collect::<Result<Vec<_>>>()?;
    for (side, name) in [ours.0, yardstick.0].into_iter().enumerate() {
        let [median, least, greatest] = spread(rates.iter().map(|pair| pair[side]).collect());
        println!("  {name:<22}{median:>10.0} packets/s ({least:.0} to {greatest:.0})");
    }
    let [median, least, greatest] = spread(
        rates
            .iter()
            .map(|[ours, yardstick]| ours / yardstick)
            .collect(),
    );
    println!(
        "  {:<22}{median:>10.2} ({least:.2} to {greatest:.2})",
        "ratio"
    );
    Ok(())
}
