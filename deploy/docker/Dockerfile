# From the repository's root: docker build -f deploy/docker/Dockerfile -t forebay .

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY .cargo .cargo
COPY crates crates
RUN cargo build --release --locked --features vendored-openssl

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 4710 --user-group --no-create-home forebay \
    && install -d -o forebay -g forebay -m 700 /var/lib/forebay
COPY --from=build /source/target/release/forebay /usr/bin/forebay
COPY deploy/docker/forebay.toml /etc/forebay/forebay.toml
USER 4710:4710
# `serve` and `check` find forebay.toml here.
WORKDIR /etc/forebay
VOLUME /var/lib/forebay
EXPOSE 4710
ENTRYPOINT ["forebay"]
CMD ["serve"]
