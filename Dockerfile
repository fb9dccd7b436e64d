# docker build --tag gradwell .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs ./
COPY proto proto
# `gradwell init --example` has these built in.
COPY configs configs
COPY data data
COPY src src
RUN cargo build --release --locked

FROM debian:bookworm-slim
# S3 and the Hugging Face Hub need the authorities, and the Hub's cache needs a home.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 65532 gradwell \
    && useradd --uid 65532 --gid 65532 --create-home gradwell
COPY --from=build /src/target/release/gradwell /usr/local/bin/gradwell
WORKDIR /opt/gradwell
COPY configs configs
COPY data data
USER 65532:65532
EXPOSE 2222
# No shell in between, so that SIGTERM reaches gradwell and it checkpoints.
ENTRYPOINT ["gradwell"]
