/// The built-in server and relay are this binary too.
#[global_allocator]
static ALLOCATOR: musterd::Allocator = musterd::Allocator;

fn main() -> std::process::ExitCode {
    muster_bench::main()
}
