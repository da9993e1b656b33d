//! The kubectl plugin is installed from this package, and lives in `plugin/`.

fn main() -> std::process::ExitCode {
    outbox_plugin::main()
}
