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

/// The bytes that it has written to files and to sockets.
pub fn written(process: &Background) -> f64 {
    let counts = std::fs::read_to_string(format!("/proc/{}/io", process.id())).unwrap();
    let line = counts.lines().find_map(|it| it.strip_prefix("wchar: "));
    line.unwrap().parse().unwrap()
}
