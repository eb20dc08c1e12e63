/* SPDX-License-Identifier: MIT-0
 * Two models in one program: one looks at camera frames, and one listens to a stream of sound.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "colour.h"
#include "meter.h"

enum { HEIGHT = 48, WIDTH = 64, PITCH = 256 }; /* Cameras pad rows: these hold 192 bytes. */

#define CHECK(model, call)                                             \
  do {                                                                 \
    const model##_status status = model##_##call;                      \
    if (status) {                                                      \
      fprintf(stderr, #call ": %s\n", model##_status_string(status)); \
      exit(1);                                                         \
    }                                                                  \
  } while (0)

static void look(colour_model* camera, uint8_t blue, uint8_t green, uint8_t red) {
  static const char* const names[] = {"red", "green", "blue"};
  static uint8_t frame[HEIGHT][PITCH];
  const uint8_t pixel[] = {blue, green, red};
  memset(frame, 0xff, sizeof frame);
  for (int y = 0; y < HEIGHT; ++y) {
    for (int x = 0; x < WIDTH; ++x) memcpy(&frame[y][3 * x], pixel, sizeof pixel);
  }

  float scores[COLOUR_SCORES_ELEMENTS];
  CHECK(colour, run_host(camera, frame[0], scores, PITCH, NULL));
  int best = 0;
  for (int i = 1; i < COLOUR_SCORES_ELEMENTS; ++i) best = scores[i] > scores[best] ? i : best;
  printf("%s %.3f\n", names[best], scores[best]);
}

static void hear(meter_model* microphone, float amplitude) {
  float samples[METER_SAMPLES_ELEMENTS], level;
  for (int i = 0; i < METER_SAMPLES_ELEMENTS; ++i) samples[i] = i % 2 ? amplitude : -amplitude;
  CHECK(meter, run_host(microphone, samples, &level, NULL));
  printf("level %.3f\n", level);
}

int main(void) {
  colour_model* camera;
  meter_model* microphone;
  CHECK(colour, create(&camera, NULL));
  CHECK(meter, create(&microphone, NULL));
  CHECK(colour, selftest(camera, NULL));
  CHECK(meter, selftest(microphone, NULL));

  look(camera, 40, 60, 200);
  look(camera, 150, 120, 30);

  hear(microphone, 0.8f);
  hear(microphone, 0.8f); /* The same block reads higher: the state remembers the first. */
  CHECK(meter, reset(microphone, NULL));
  hear(microphone, 0.8f);

  CHECK(colour, destroy(camera));
  CHECK(meter, destroy(microphone));
  return 0;
}
