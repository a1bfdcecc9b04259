#pragma once

#define JK_EXPORT extern "C" __attribute__((visibility("default")))
