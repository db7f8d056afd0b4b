# From the top of the checkout:
#   docker build -f deploy/Dockerfile --target agent -t farstack-agent .
#   docker build -f deploy/Dockerfile --target collector -t farstack-collector .
# docs/containers.md tells how to run the images.
ARG BASE=debian:12-slim

FROM $BASE AS build
WORKDIR /src
COPY deploy/install-deps deploy/
RUN deploy/install-deps
COPY CMakeLists.txt LICENSE ./
COPY agent agent
COPY collector collector
COPY deploy deploy
COPY docs docs
COPY schema schema
COPY shared shared
RUN cmake -S . -B build -G Ninja && cmake --build build --target package

FROM $BASE AS agent
COPY --from=build /src/build/farstack-agent_*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends /tmp/*.deb ca-certificates \
    && rm -rf /tmp/*.deb /var/lib/apt/lists/*
# The agent runs as root, because container runtimes give added capabilities only to root.
ENTRYPOINT ["farstack-agent"]

FROM $BASE AS collector
COPY --from=build /src/build/farstack-collector_*.deb /tmp/
RUN apt-get update \
    && apt-get install -y --no-install-recommends /tmp/*.deb ca-certificates \
    && rm -rf /tmp/*.deb /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 /var/lib/farstack
USER 65532:65532
ENV FARSTACK_DATA=/var/lib/farstack
VOLUME /var/lib/farstack
EXPOSE 7420 7421
# Without this, Docker takes a SIGHUP for a stop, and no longer restarts the container.
STOPSIGNAL SIGTERM
ENTRYPOINT ["farstack-collector"]
