//! What kubectl's shell completion runs for the words after `kubectl howdah`.

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let words: Vec<String> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    howdah_cli::complete::answer(&words).await;
}
