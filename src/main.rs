fn main() -> std::process::ExitCode {
    gradwell::main()
}
