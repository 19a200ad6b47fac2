//! `muster`.

/// Much of what one thread allocates is freed by another, and the C libraries' allocators are slow
/// at that. They also keep large blocks that each thread has once used.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    muster::cli::main()
}
