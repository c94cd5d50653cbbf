# cmake -S examples/firmware -B build -DMODEL=model.int8.tflite -DCPU=cortex-m55
# cmake --build build --target run
cmake_minimum_required(VERSION 3.18)

set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
project(firmware C)

set(MODEL "" CACHE FILEPATH "The quantized .tflite file")
set(CPU cortex-m4 CACHE STRING "cortex-m4, cortex-m7 or cortex-m55")
set(QUANTIZE quantize CACHE STRING "The quantize command")

# The boards that QEMU has with these cores.
set(BOARD_cortex-m4 mps2-an386)
set(BOARD_cortex-m7 mps2-an500)
set(BOARD_cortex-m55 mps3-an547)
if(NOT EXISTS "${MODEL}" OR NOT BOARD_${CPU})
  message(FATAL_ERROR "Set MODEL to a .tflite file, and CPU to cortex-m4, cortex-m7 or cortex-m55")
endif()

# The model is compiled again whenever its file changes.
set(GENERATED "${CMAKE_CURRENT_BINARY_DIR}/${CPU}")
add_custom_command(
  OUTPUT "${GENERATED}/model.h" "${GENERATED}/model.o" "${GENERATED}/model_self_test.c"
  COMMAND ${QUANTIZE} compile "${MODEL}" --cpu ${CPU} -o "${GENERATED}"
  DEPENDS "${MODEL}"
  VERBATIM)

add_executable(firmware main.c startup.c "${GENERATED}/model.o" "${GENERATED}/model_self_test.c")
target_include_directories(firmware PRIVATE "${GENERATED}")

set(CORE -mcpu=${CPU} -mthumb -mfloat-abi=hard)
target_compile_options(firmware PRIVATE ${CORE} -O2 -Wall -Wextra)
target_link_options(firmware PRIVATE ${CORE} -nostartfiles --specs=nano.specs
  -Wl,--defsym=FLASH=0,--defsym=RAM=0x20000000 "-T${CMAKE_CURRENT_SOURCE_DIR}/board.ld")

add_custom_target(run
  COMMAND qemu-system-arm -M ${BOARD_${CPU}} -display none -semihosting -kernel $<TARGET_FILE:firmware>
  DEPENDS firmware
  VERBATIM)
