# Howdah's image: the operator, the agent, its supervisor and the runner, all static, and CA roots.
#
#   docker build -t howdah .
#
# --build-arg PROFILE=dev compiles in a fraction of the time, and gives larger and slower programs.
# With --build-arg BINARIES=prebuilt nothing is compiled: the context then holds the four binaries in bin/,
# and BUILD_IMAGE needs only a shell and CA roots.
ARG BUILD_IMAGE=rust:1.95-slim-trixie
ARG RUNTIME_IMAGE=scratch

FROM ${BUILD_IMAGE} AS build
LABEL dev.howdah.stage=build
ARG BINARIES=source
ARG PROFILE=release
WORKDIR /src
COPY . .
RUN set -eu; \
    if [ "$BINARIES" != prebuilt ]; then \
        CARGO_INCREMENTAL=0 RUSTFLAGS="-C target-feature=+crt-static" \
            cargo build --profile "$PROFILE" --target host-tuple --locked -p howdah-operator -p howdah-agent; \
        mkdir bin; \
        for name in operator agent supervisor runner; do cp target/*-linux-*/*/howdah-$name bin/; done; \
        rm -r target; \
    fi; \
    chmod 755 bin/howdah-*

FROM ${RUNTIME_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/bin/ /
USER 65532:65532
# "No such file or directory" here means that the binaries are not static.
RUN ["/howdah-operator", "--version"]
ENTRYPOINT ["/howdah-operator"]
