fn main() -> std::process::ExitCode {
    musterd::main(std::env::args_os())
}
