fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=howdah");
    println!("cargo:rerun-if-changed=../contract/howdah");
    let descriptors = protox::compile(["howdah/v1/agent.proto", "howdah/v1/runner.proto"], [".", "../contract"])?;
    let builder = tonic_prost_build::configure().extern_path(".howdah.report.v1", "::howdah_contract::report");
    Ok(builder.compile_fds(descriptors)?)
}
