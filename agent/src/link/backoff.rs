//! Pauses between dials: brief while a cluster is booting, longer in an outage, and always spread.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(100);
/// Machines boot in any order, and every second spent here is added to the bootstrap.
const WHILE_BOOTING: Duration = Duration::from_secs(1);
const BOOTING_ATTEMPTS: u32 = 600;
const IN_AN_OUTAGE: Duration = Duration::from_secs(15);
/// A refusal needs a person, so asking again soon only fills logs.
const AFTER_REFUSAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Backoff {
    attempts: u32,
    was_connected: bool,
}

impl Backoff {
    /// From now on the whole fleet may lose the coordinator at once.
    pub fn connected(&mut self) {
        *self = Self { attempts: 0, was_connected: true };
    }

    pub fn pause(&mut self, refused: bool) -> Duration {
        self.attempts = self.attempts.saturating_add(1);
        let (first, longest) = match self {
            _ if refused => (AFTER_REFUSAL, AFTER_REFUSAL),
            Self { was_connected: false, attempts: ..BOOTING_ATTEMPTS } => (FIRST, WHILE_BOOTING),
            _ => (WHILE_BOOTING, IN_AN_OUTAGE),
        };
        let ceiling = first.mul_f64(1.5_f64.powi(self.attempts.min(32) as i32 - 1)).min(longest);
        ceiling.mul_f64(0.1 + 0.9 * fastrand::f64())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agents_that_lose_the_coordinator_together_do_not_return_together() {
        fastrand::seed(1);
        let mut per_tenth_of_a_second = [0; 10];
        for _ in 0..500 {
            let mut backoff = Backoff::default();
            backoff.connected();
            per_tenth_of_a_second[(backoff.pause(false).as_millis() / 100) as usize] += 1;
        }
        assert!(
            per_tenth_of_a_second.iter().all(|&agents| agents < 100),
            "{per_tenth_of_a_second:?}"
        );
    }

    #[test]
    fn a_booting_machine_never_waits_long_to_dial_again() {
        let mut backoff = Backoff::default();
        assert!((1..BOOTING_ATTEMPTS).all(|_| backoff.pause(false) <= WHILE_BOOTING));
    }
}
