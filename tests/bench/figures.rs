//! Samples, and their rows in the table.

use std::cell::RefCell;

const MISS_ON_ONE_SIDE: f64 = 0.05;
/// Fewer samples give no interval of that confidence.
const FEWEST_SAMPLES: usize = 5;

/// One value for each round.
#[derive(Default)]
pub struct Samples(RefCell<Vec<f64>>);

impl Samples {
    pub fn add(&self, value: f64) {
        self.0.borrow_mut().push(value);
    }

    pub fn mean(&self) -> f64 {
        self.0.borrow().iter().sum::<f64>() / self.0.borrow().len() as f64
    }

    /// The difference within each round.
    pub fn less(&self, other: &Self) -> Self {
        let (own, other) = (self.0.borrow(), other.0.borrow());
        let differences = own.iter().zip(&*other).map(|(own, other)| own - other);
        Self(RefCell::new(differences.collect()))
    }

    fn sorted(&self) -> Vec<f64> {
        let mut values = self.0.borrow().clone();
        values.sort_by(f64::total_cmp);
        values
    }

    /// An interval that holds the true median with a confidence of at least 90%, whatever the
    /// distribution. Under five samples give none, and then this is their range.
    fn interval(&self) -> (f64, f64) {
        let values = self.sorted();
        let count = values.len();
        // The number of samples below the median is binomial.
        let mut chance_of_exactly = 0.5_f64.powi(count as i32);
        let mut chance_of_at_most = chance_of_exactly;
        let mut dropped = 0;
        loop {
            chance_of_exactly *= (count - dropped) as f64 / (dropped + 1) as f64;
            chance_of_at_most += chance_of_exactly;
            if chance_of_at_most > MISS_ON_ONE_SIDE {
                return (values[dropped], values[count - 1 - dropped]);
            }
            dropped += 1;
        }
    }

    fn show(&self, unit: &str) -> String {
        let values = self.sorted();
        let (least, most) = self.interval();
        let median = f64::midpoint(values[(values.len() - 1) / 2], values[values.len() / 2]);
        let places = if most == 0.0 {
            0
        } else {
            (2.0 - most.abs().log10().floor()).clamp(0.0, 4.0) as usize
        };
        let range = if least == most {
            String::new()
        } else {
            format!(" ({least:.places$}–{most:.places$})")
        };
        format!("{median:.places$}{unit}{range}")
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    Under(f64),
    AtLeast(f64),
    None,
}

impl Target {
    /// The last two cells. An interval that spans the target decides nothing.
    fn judge(self, samples: &Samples, unit: &str) -> String {
        let (words, limit, holds): (_, _, fn(&f64, &f64) -> bool) = match self {
            Self::AtMost(limit) => ("at most", limit, f64::le),
            Self::Under(limit) => ("under", limit, f64::lt),
            Self::AtLeast(limit) => ("at least", limit, f64::ge),
            Self::None => return "|".to_owned(),
        };
        let (least, most) = samples.interval();
        let result = match (holds(&least, &limit), holds(&most, &limit)) {
            _ if samples.sorted().len() < FEWEST_SAMPLES => "too few rounds",
            (false, false) => "**missed**",
            (true, true) => "met",
            _ => "inconclusive",
        };
        format!("{words} {limit}{unit} | {result}")
    }
}

/// The target is for the ratios of the pairs.
pub fn beside(what: &str, unit: &str, own: &Samples, baseline: &Samples, target: Target) {
    let ratios = Samples::default();
    own.0
        .borrow()
        .iter()
        .zip(&*baseline.0.borrow())
        .for_each(|(own, other)| ratios.add(own / other));
    println!(
        "| {what} | {} | {} | {} | {} |",
        own.show(unit),
        baseline.show(unit),
        ratios.show(""),
        target.judge(&ratios, "")
    );
}

/// The target is for the samples themselves.
pub fn alone(what: &str, unit: &str, own: &Samples, baseline: Option<&Samples>, target: Target) {
    let baseline = baseline
        .map(|samples| samples.show(unit))
        .unwrap_or_default();
    println!(
        "| {what} | {} | {baseline} | | {} |",
        own.show(unit),
        target.judge(own, unit)
    );
}
