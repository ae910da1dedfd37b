fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=howdah");
    Ok(prost_build::compile_fds(protox::compile(["howdah/report/v1/report.proto"], ["."])?)?)
}
