# docker build --tag gradwell .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock build.rs ./
COPY proto proto
COPY src src
RUN cargo build --release --locked

FROM debian:bookworm-slim
COPY --from=build /src/target/release/gradwell /usr/local/bin/gradwell
WORKDIR /opt/gradwell
COPY configs configs
COPY data data
USER 65532:65532
EXPOSE 2222
# No shell in between, so that SIGTERM reaches gradwell and it checkpoints.
ENTRYPOINT ["gradwell"]
