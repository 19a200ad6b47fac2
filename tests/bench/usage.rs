//! What a process has used so far.

use std::time::Duration;

use muster_tests::programs::Background;

/// In seconds.
pub fn cpu(process: &Background) -> f64 {
    let pid = nix::unistd::Pid::from_raw(process.id() as i32);
    let clock = nix::time::ClockId::pid_cpu_clock_id(pid).unwrap();
    Duration::from(clock.now().unwrap()).as_secs_f64()
}

/// Its CPU seconds once it has worked off what was queued.
pub fn cpu_at_rest(server: &Background) -> f64 {
    loop {
        let before = cpu(server);
        std::thread::sleep(Duration::from_millis(300));
        if cpu(server) - before < 0.045 {
            return cpu(server);
        }
    }
}
