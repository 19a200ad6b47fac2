//! `muster`.

/// Much of what one thread allocates is freed by another, and the C libraries' allocators are slow
/// at that.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc would keep free pages for a second, and the copies of a large spec would add up.
#[allow(unsafe_code, reason = "mimalloc offers this only as a C function")]
fn give_free_pages_back_at_once() {
    use libmimalloc_sys::{mi_option_purge_delay, mi_option_set};
    // SAFETY: the function takes only numbers, and no other thread runs yet.
    unsafe { mi_option_set(mi_option_purge_delay, 0) }
}

fn main() -> std::process::ExitCode {
    give_free_pages_back_at_once();
    muster::cli::main()
}
