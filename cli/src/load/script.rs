//! Streams a script through the rewriter into psql.

use std::process::Stdio;

use anyhow::{Context, Result};

use super::input::Bytes;
use super::lexer::{Lexer, count_lines};
use super::rewrite::Rewriter;
use super::session::Pod;
use crate::remote::{self, Feed};

const CHUNK: usize = 64 << 10;
const PSQL: &str = "$PSQL --output=/dev/null --file=-";

pub async fn load(pod: &Pod, bytes: Bytes, mut rewriter: Rewriter) -> Result<Rewriter> {
    let psql = pod.at_work(&rewriter.database(), !rewriter.is_adding(), PSQL);
    let (input, rewritten) = remote::produce(move |feed| translate(bytes, &mut rewriter, feed).map(|()| rewriter));
    remote::exchange(&psql, input, Stdio::null()).await?;
    rewritten.await.context("psql ended before the script")
}

/// Each piece keeps the number of its line.
fn translate(bytes: Bytes, rewriter: &mut Rewriter, feed: &Feed) -> Result<()> {
    let (mut lexer, mut chunk, mut reached) = (Lexer::new(bytes), rewriter.opening().into_bytes(), 1);
    while let Some((line, piece)) = lexer.next_piece()? {
        let text = rewriter.rewrite(piece).with_context(|| format!("line {line}"))?;
        let needed = std::mem::take(&mut rewriter.roles.needed).into_bytes();
        for text in [needed, text].into_iter().filter(|text| !text.is_empty()) {
            chunk.extend((reached..line).map(|_| b'\n'));
            reached = reached.max(line) + count_lines(&text);
            chunk.extend_from_slice(&text);
        }
        if chunk.len() >= CHUNK {
            feed.send(std::mem::take(&mut chunk))?;
        }
    }
    chunk.extend(rewriter.closing()?.bytes());
    feed.send(chunk)
}
