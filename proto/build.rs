fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=howdah");
    let descriptors = protox::compile(["howdah/v1/agent.proto", "howdah/v1/runner.proto"], ["."])?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}
