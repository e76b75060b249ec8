fn main() -> std::process::ExitCode {
    hookbench::main()
}
